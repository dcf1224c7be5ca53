// Copies and fills.
#include <algorithm>
#include <cstring>

#include "driver.h"

namespace simgpu {
namespace {

// Up to this size the real driver takes a copy of pageable source bytes and returns at once.
constexpr size_t INLINE_BYTES = 64 << 10;

enum Side { ANYWHERE, GPU_VISIBLE, HOST };

// Whether the range is pageable. It must otherwise lie within one allocation or registration.
bool check_range(uintptr_t start, size_t size, Side side) {
    const Region* region = find_region(start);
    require(start != 0 && start + size >= start);
    require(region ? start + size <= reachable_end(start) : side != GPU_VISIBLE);
    require(!region || side != HOST || !region->on_device());
    return !region;
}

struct Rows {
    size_t width, count = 1, dst_pitch = 0, src_pitch = 0;
};

void copy(uintptr_t dst, Side dst_side, uintptr_t src, Side src_side, Rows rows, void* handle,
          bool synchronous) {
    StreamPtr stream = find_stream(handle);
    if (!rows.width || !rows.count) return;
    size_t src_size = rows.width + (rows.count - 1) * rows.src_pitch;
    bool pageable_dst = check_range(dst, rows.width + (rows.count - 1) * rows.dst_pitch, dst_side);
    bool pageable_src = check_range(src, src_size, src_side);
    bool dst_on_device = !pageable_dst && find_region(dst)->on_device();
    bool src_on_device = !pageable_src && find_region(src)->on_device();

    std::string snapshot;
    if (pageable_src && src_size <= INLINE_BYTES && !stream->capture)
        snapshot.assign(reinterpret_cast<const char*>(src), src_size);
    // A "synchronous" copy from device or small pageable memory to the device may still be in
    // flight when it returns.
    bool waits = pageable_dst || (pageable_src && snapshot.empty()) ||
                 (synchronous && !(dst_on_device && (src_on_device || pageable_src)));
    Fence done = submit(stream, [=] {
        DeviceAccess access;
        auto* from = snapshot.empty() ? reinterpret_cast<const char*>(src) : snapshot.data();
        for (size_t row = 0; row < rows.count; ++row)
            memmove(reinterpret_cast<char*>(dst) + row * rows.dst_pitch,
                    from + row * rows.src_pitch, rows.width);
        return SUCCESS;
    });
    if (waits) done.wait(), throw_if_sticky();
}

template <class T>
void fill(uintptr_t dst, T value, size_t count, void* handle) {
    StreamPtr stream = find_stream(handle);
    if (!count) return;
    require(dst % sizeof(T) == 0);
    check_range(dst, count * sizeof(T), GPU_VISIBLE);
    submit(stream, [=] {
        DeviceAccess access;
        std::fill_n(reinterpret_cast<T*>(dst), count, value);
        return SUCCESS;
    });
}

struct BatchAttributes {
    int source_order, hints[4];
    unsigned flags;
};

void copy_batch(uintptr_t* dsts, uintptr_t* srcs, size_t* sizes, size_t count,
                BatchAttributes* attributes, size_t* firsts, size_t attribute_count, void* handle) {
    StreamPtr stream = find_stream(handle);
    require(!is_legacy(stream));
    require(dsts && srcs && sizes && count && attributes && firsts);
    require(attribute_count && attribute_count <= count && firsts[0] == 0);
    for (size_t i = 0; i < attribute_count; ++i)
        require(attributes[i].source_order >= 1 && attributes[i].source_order <= 3);
    if (stream->capture) stream->capture->spoil(STREAM_CAPTURE_UNSUPPORTED);
    for (size_t i = 0; i < count; ++i) {
        require(sizes[i] > 0);
        check_range(dsts[i], sizes[i], ANYWHERE), check_range(srcs[i], sizes[i], ANYWHERE);
    }
    // A batch promises no order among its copies.
    for (size_t i = count; i-- > 0;)
        copy(dsts[i], ANYWHERE, srcs[i], ANYWHERE, {sizes[i]}, handle, false);
}

struct Plane {
    size_t x, y;
    int memory_type;
    uintptr_t host, device, array;
    size_t pitch;

    uintptr_t start() const { return (memory_type == 1 ? host : device) + y * pitch + x; }
    Side side() const { return memory_type == 1 ? HOST : memory_type == 2 ? GPU_VISIBLE : ANYWHERE; }
};

struct Copy2D {
    Plane src, dst;
    size_t width, height;
};

}  // namespace

#define COPY(name, async_name, dst_side, src_side)                                       \
    DRIVER int name(uintptr_t dst, uintptr_t src, size_t size) {                         \
        return call(__func__, ON_GPU,                                                    \
                    [&] { copy(dst, dst_side, src, src_side, {size}, nullptr, true); }); \
    }                                                                                    \
    DRIVER int async_name(uintptr_t dst, uintptr_t src, size_t size, void* stream) {     \
        return call(__func__, ON_GPU,                                                    \
                    [&] { copy(dst, dst_side, src, src_side, {size}, stream, false); }); \
    }
COPY(cuMemcpy, cuMemcpyAsync, ANYWHERE, ANYWHERE)
COPY(cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2, GPU_VISIBLE, HOST)
COPY(cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2, HOST, GPU_VISIBLE)
COPY(cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2, GPU_VISIBLE, GPU_VISIBLE)

#define FILL(name, async_name, T)                                                 \
    DRIVER int name(uintptr_t dst, T value, size_t count) {                       \
        return call(__func__, ON_GPU, [&] { fill(dst, value, count, nullptr); }); \
    }                                                                             \
    DRIVER int async_name(uintptr_t dst, T value, size_t count, void* stream) {   \
        return call(__func__, ON_GPU, [&] { fill(dst, value, count, stream); });  \
    }
FILL(cuMemsetD8_v2, cuMemsetD8Async, uint8_t)
FILL(cuMemsetD16_v2, cuMemsetD16Async, uint16_t)
FILL(cuMemsetD32_v2, cuMemsetD32Async, uint32_t)

DRIVER int cuMemcpy2DAsync_v2(const Copy2D* c, void* stream) {
    return call(__func__, ON_GPU, [&] {
        require(c && c->src.pitch >= c->width && c->dst.pitch >= c->width);
        require(c->src.pitch <= INT32_MAX && c->dst.pitch <= INT32_MAX);
        copy(c->dst.start(), c->dst.side(), c->src.start(), c->src.side(),
             {c->width, c->height, c->dst.pitch, c->src.pitch}, stream, false);
    });
}

DRIVER int cuMemcpyBatchAsync(uintptr_t* dsts, uintptr_t* srcs, size_t* sizes, size_t count,
                              BatchAttributes* attributes, size_t* firsts, size_t attribute_count,
                              size_t* failed, void* stream) {
    return call(__func__, ON_GPU, [&] {
        put(failed, SIZE_MAX);
        copy_batch(dsts, srcs, sizes, count, attributes, firsts, attribute_count, stream);
    });
}

DRIVER int cuMemcpyBatchAsync_v2(uintptr_t* dsts, uintptr_t* srcs, size_t* sizes, size_t count,
                                 BatchAttributes* attributes, size_t* firsts,
                                 size_t attribute_count, void* stream) {
    return call(__func__, ON_GPU, [&] {
        copy_batch(dsts, srcs, sizes, count, attributes, firsts, attribute_count, stream);
    });
}

}  // namespace simgpu
