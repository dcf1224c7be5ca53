// Kernels for the simulated driver's own test.
struct Probe {
    unsigned* data;
    unsigned count;
};

// Adds data[1..=count] into data[0], through shuffles, shared memory and a barrier.
extern "C" __global__ void __launch_bounds__(128) probe_sum(const __grid_constant__ Probe p) {
    __shared__ unsigned partial[4];
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    unsigned sum = i < p.count ? __ldg(p.data + 1 + i) : 0;
    for (int flip = 16; flip; flip /= 2) sum += __shfl_xor_sync(~0u, sum, flip);
    if (threadIdx.x % 32) return;
    partial[threadIdx.x / 32] = sum;
    __syncthreads();
    if (threadIdx.x == 0) atomicAdd(p.data, partial[0] + partial[1] + partial[2] + partial[3]);
}

extern "C" __global__ void probe_store(const __grid_constant__ Probe p) {
    *reinterpret_cast<uint4*>(p.data + p.count) = make_uint4(1, 2, 3, 4);
}
