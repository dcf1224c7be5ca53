# The simulated CUDA driver: tests/simgpu, linked with host builds of the real kernels.

TEST_TARGETS += test-simgpu

SIMGPU_FLAGS := -std=c++17 -fPIC -fvisibility=hidden -fcf-protection=none -pthread -g1
# These make a kernel call tests/simgpu/threads.cpp about each access. No runtime is linked.
SIMGPU_KERNEL_FLAGS := -O2 -fno-strict-aliasing -ffp-contract=off \
	-fsanitize=kernel-address,alignment --param asan-instrumentation-with-call-threshold=0
SIMGPU_OBJECTS := $(patsubst %,$(SIMGPU)/%.o,\
	$(wildcard tests/simgpu/*.cpp kernels/*.cu) tests/simgpu/selftest/kernels.cu)

.PHONY: simgpu
simgpu: $(SIMGPU)/libcuda.so.1 ## Build the simulated driver in build/simgpu

$(SIMGPU)/libcuda.so.1: $(SIMGPU_OBJECTS)
	$(CXX) -shared -pthread -Wl,-soname,libcuda.so.1,-Bsymbolic,-z,nodelete,-z,defs $^ -ldl -o $@

$(SIMGPU)/%.cpp.o: %.cpp $(wildcard tests/simgpu/*.h)
	@mkdir -p $(@D)
	$(CXX) $(SIMGPU_FLAGS) -O1 -Wall -Wextra -c $< -o $@

# `name(const __grid_constant__ T p)` becomes `simgpu_kernel_name(const T& p)`, so that the driver
# can call any kernel with a pointer, and no thread copies the parameter.
$(SIMGPU)/%.cu.o: %.cu $(wildcard kernels/*.cuh kernels/*.h) tests/simgpu/shim.h tests/simgpu/device.h
	@mkdir -p $(@D)
	$(CXX) $(SIMGPU_FLAGS) -E -x c++ -include tests/simgpu/shim.h $< \
		| sed -zE 's/(\w+)\s*\(\s*const\s+__grid_constant__\s+([^()]*\W)(\w+)\s*\)/simgpu_kernel_\1(const \2\& \3)/g' \
		| $(CXX) $(SIMGPU_FLAGS) $(SIMGPU_KERNEL_FLAGS) -x c++-cpp-output -c - -o $@

$(SIMGPU)/selftest: tests/simgpu/selftest/main.cpp $(SIMGPU)/libcuda.so.1
	$(CXX) -std=c++17 -pthread -Wall -Wextra $^ -ldl -o $@

test-simgpu: $(SIMGPU)/selftest ## Check the simulated driver itself
	$(ON_SIMGPU) KVFERRY_SIMGPU_HIDE=cuMemcpyBatchAsync $<
