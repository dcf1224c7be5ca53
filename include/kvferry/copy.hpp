// What a copy is made of: ids, two sides, and how to convert.

#ifndef KVFERRY_COPY_HPP
#define KVFERRY_COPY_HPP

#include <numeric>
#include <vector>

#include "types.hpp"

KVFERRY_NAMESPACE_BEGIN

/// Block or slot ids. It copies those of a list or range, so it cannot dangle.
class Ids {
public:
    Ids() = default;
    Ids(std::initializer_list<int64_t> ids) : owned_(ids) {}
    template <class Id, class = std::enable_if_t<std::is_integral_v<Id>>>
    Ids(std::initializer_list<Id> ids) : owned_(ids.begin(), ids.end()) {}
    Ids(std::vector<int64_t> &&ids) noexcept : owned_(std::move(ids)) {}

    /// From any range of integers.
    template <class Items, class Id = std::decay_t<decltype(*std::begin(std::declval<Items &>()))>,
              class = std::enable_if_t<std::is_integral_v<Id>>>
    Ids(Items &&ids) {
        if constexpr (std::is_same_v<decltype(std::begin(ids)), decltype(std::end(ids))>)
            owned_.assign(std::begin(ids), std::end(ids));
        else
            for (const Id id : ids) owned_.push_back(int64_t(id));
    }

    /// `first`, `first + 1`, and so on.
    static Ids sequence(int64_t first, size_t count) {
        std::vector<int64_t> ids(count);
        std::iota(ids.begin(), ids.end(), first);
        return ids;
    }

    /// int32_t or int64_t ids in host memory, not copied: they must stay valid until the submit returns.
    template <class Id>
    static Ids view(const Id *ids, size_t count) noexcept {
        static_assert(std::is_integral_v<Id> && std::is_signed_v<Id> && (sizeof(Id) == 4 || sizeof(Id) == 8),
                      "ids are signed integers of 32 or 64 bits");
        Ids made;
        made.viewed_ = {ids, count, sizeof(Id) == 4 ? Dtype::i32 : Dtype::i64, 0};
        return made;
    }

    /// Ids in device or pinned memory, which must stay valid until the transfer ends. -1 is skipped.
    template <class Id>
    static Ids on_device(const Id *ids, size_t count) noexcept {
        Ids made = view(ids, count);
        made.viewed_->flags = KVF_IDS_ON_DEVICE;
        return made;
    }

    size_t size() const noexcept { return view().count; }

private:
    friend class Binding;
    friend class Side;

    struct View {
        const void *data;
        size_t count;
        Dtype dtype;
        uint32_t flags;
    };

    View view() const noexcept { return viewed_.value_or(View{owned_.data(), owned_.size(), Dtype::i64, 0}); }

    std::vector<int64_t> owned_;
    std::optional<View> viewed_;
};

/// A cache, ids into it, and the ranges that take part: see Cache::blocks and Cache::slots. The cache
/// must live until the side is submitted.
class Side {
public:
    /// Each takes `count` coordinates from `start`, instead of the whole axis.
    Side &layers(uint64_t start, uint64_t count) { return layers_ = Range{start, count}, *this; }
    Side &kv(uint64_t start, uint64_t count) { return kv_ = Range{start, count}, *this; }
    Side &heads(uint64_t start, uint64_t count) { return heads_ = Range{start, count}, *this; }
    /// This one counts along the whole sequence of tokens that the ids spell.
    Side &tokens(uint64_t start, uint64_t count) { return tokens_ = Range{start, count}, *this; }

    /// For a block file, one tag for each id: what a write stores, or what a read expects.
    Side &tags(Span<uint64_t> tags) { return tags_.emplace(tags.begin(), tags.end()), *this; }

    /// How many ids it has.
    size_t size() const noexcept { return ids_.size(); }

    /// C takes the number of tags on trust, so it is checked here.
    std::optional<Error> refusal() const {
        if (!tags_ || tags_->size() == size()) return std::nullopt;
        return Error(Status::invalid_argument, "there are " + std::to_string(tags_->size()) + " tags for " +
                                                   std::to_string(size()) + " ids; give one for each");
    }

    /// The C form, which points into this object.
    kvf_side raw() const noexcept {
        const Ids::View ids = ids_.view();
        auto side = detail::sized<kvf_side>();
        side.cache = cache_;
        side.ids = ids.data;
        side.id_count = ids.count;
        side.id_dtype = uint32_t(ids.dtype);
        side.id_flags = ids.flags | detail::flag(slots_, KVF_IDS_SLOTS);
        side.layers = detail::pointer_to(layers_);
        side.kv = detail::pointer_to(kv_);
        side.heads = detail::pointer_to(heads_);
        side.tokens = detail::pointer_to(tokens_);
        side.tags = tags_ ? tags_->data() : nullptr;
        return side;
    }

private:
    friend class Cache;

    Side(const kvf_cache *cache, Ids ids, bool slots) : cache_(cache), ids_(std::move(ids)), slots_(slots) {}

    const kvf_cache *cache_;
    Ids ids_;
    bool slots_;
    std::optional<Range> layers_, kv_, heads_, tokens_;
    std::optional<std::vector<uint64_t>> tags_;
};

/// Copies the tokens of `src` to those of `dst`, in order.
class Copy {
public:
    Copy(Side src, Side dst) : src_(std::move(src)), dst_(std::move(dst)) {}

    /// Converts between the two dtypes. With FP8 on one side, it takes one scale, or one for each
    /// (layer, kv) of that cache.
    Copy &cast(Span<float> scales = {}) { return scales_.emplace(scales.begin(), scales.end()), *this; }
    /// A stage can be let go or awaited alone. Lower stages go first.
    Copy &stage(uint32_t number) { return stage_ = number, *this; }
    /// Gives each layer a stage of its own: the copy's layer n is stage n, or that many after `stage`.
    Copy &by_layer() { return by_layer_ = true, *this; }
    /// Demands a route.
    Copy &route(Route demanded) { return route_ = demanded, *this; }

    std::optional<Error> refusal() const { return src_.refusal() ? src_.refusal() : dst_.refusal(); }

    /// The C form, which points into this object and at `sides`.
    kvf_copy raw(std::pair<kvf_side, kvf_side> &sides) const noexcept {
        sides = {src_.raw(), dst_.raw()};
        auto copy = detail::sized<kvf_copy>();
        copy.src = &sides.first;
        copy.dst = &sides.second;
        copy.flags = detail::flag(scales_.has_value(), KVF_COPY_CAST) | detail::flag(by_layer_, KVF_COPY_BY_LAYER);
        if (scales_) {
            copy.scales = scales_->data();
            copy.scale_count = scales_->size();
        }
        copy.stage = stage_;
        copy.route = uint32_t(route_);
        return copy;
    }

private:
    Side src_, dst_;
    std::optional<std::vector<float>> scales_;
    uint32_t stage_ = 0;
    bool by_layer_ = false;
    Route route_ = Route::any;
};

struct RouteInfo {
    Route route;
    /// The longest run that is contiguous on both sides.
    uint64_t run_bytes;
    std::string reason;

    using Raw = kvf_route_info;
    static RouteInfo from(const Raw &raw) { return {Route(raw.route), raw.run_bytes, raw.reason}; }
};

/// What a fill writes, and a verify expects.
struct Pattern {
    uint32_t kind;
    uint64_t value;

    static Pattern constant(uint8_t byte) noexcept { return {KVF_PATTERN_CONSTANT, byte}; }
    /// `(block + layer + offset) % 256`.
    static Pattern sequence() noexcept { return {KVF_PATTERN_SEQUENCE, 0}; }
    /// Bytes that depend on the seed and their logical coordinates alone.
    static Pattern random(uint64_t seed) noexcept { return {KVF_PATTERN_RANDOM, seed}; }
};

KVFERRY_NAMESPACE_END

#endif
