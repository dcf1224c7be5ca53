// Layouts.

#ifndef KVFERRY_LAYOUT_HPP
#define KVFERRY_LAYOUT_HPP

#include <string>
#include <vector>

#include "types.hpp"

KVFERRY_NAMESPACE_BEGIN

inline constexpr uint64_t max_strides = KVF_MAX_STRIDES;

enum class Axis : uint32_t {
    block = KVF_AXIS_BLOCK,
    layer = KVF_AXIS_LAYER,
    kv = KVF_AXIS_KV,
    token = KVF_AXIS_TOKEN,
    head = KVF_AXIS_HEAD,
    dim = KVF_AXIS_DIM,
};

/// {blocks, layers, kv, tokens, heads, dim}. An axis that a cache lacks has extent 1.
using Geometry = kvf_geometry;

/// One axis of a layout, or one part of a split axis.
struct Stride {
    Axis axis;
    uint64_t extent;
    /// 0 for an axis that chooses a buffer.
    uint64_t bytes;
};

struct LayoutInfo {
    Dtype dtype;
    Geometry geometry;
    /// How many buffers a cache of this layout has, and the least size of each.
    uint64_t buffer_count, buffer_bytes;
    /// The payload of one block, without padding.
    uint64_t block_bytes;
    /// Outermost first. The first `buffer_axes` choose a buffer.
    std::vector<Stride> strides;
    uint32_t buffer_axes;

    using Raw = kvf_layout_info;
    static LayoutInfo from(const Raw &raw) {
        std::vector<Stride> strides;
        for (const kvf_stride &stride : Span<kvf_stride>(raw.strides, raw.stride_count))
            strides.push_back({Axis(stride.axis), stride.extent, stride.bytes});
        return {Dtype(raw.dtype), raw.geometry,       raw.buffer_count, raw.buffer_bytes,
                raw.block_bytes,  std::move(strides), raw.buffer_axes};
    }
};

struct Location {
    uint64_t buffer, offset;
};

/// A dtype and a list of axes with extents and strides. It holds no memory.
class Layout : public detail::Handle<kvf_layout, kvf_layout_free> {
public:
    using Handle::Handle;

    /// From an axis string, such as "layer / kv block token head dim", or a preset, such as "universal".
    static Result<Layout> parse(const Text &axes, Dtype dtype, const Geometry &geometry) {
        return detail::get<Layout>(kvf_layout_parse, axes.c_str(), uint32_t(dtype), &geometry);
    }

    /// From axes, outermost first. The first `buffer_axes` choose among separate buffers.
    static Result<Layout> create(Span<Stride> strides, uint32_t buffer_axes, Dtype dtype) {
        std::vector<kvf_stride> raw;
        for (const Stride &stride : strides) raw.push_back({uint64_t(stride.axis), stride.extent, stride.bytes});
        return detail::get<Layout>(kvf_layout_create, raw.data(), raw.size(), buffer_axes, uint32_t(dtype));
    }

    Result<LayoutInfo> info() const { return detail::describe<LayoutInfo>(kvf_layout_describe, get()); }

    /// Where a (block, layer, kv) region starts.
    Result<Location> locate(uint64_t block, uint64_t layer, uint64_t kv) const {
        Location found{};
        return detail::call_then<Location>([&] { return found; }, kvf_layout_locate, get(), block, layer, kv,
                                           &found.buffer, &found.offset);
    }

    /// The axis string, with extents.
    std::string to_string() const {
        std::string text(kvf_layout_format(get(), nullptr, 0), '\0');
        kvf_layout_format(get(), text.data(), text.size() + 1);
        return text;
    }
};

KVFERRY_NAMESPACE_END

#endif
