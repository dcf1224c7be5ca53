// One space of a store's keys: its puts, gets, holds and feed.

#ifndef KVFERRY_BINDING_HPP
#define KVFERRY_BINDING_HPP

#include "copy.hpp"
#include "keys.hpp"
#include "transfer.hpp"

KVFERRY_NAMESPACE_BEGIN

struct HoldOptions {
    /// Also keeps the keys in the memory tier: those that are there now, and those that a prefetch or a get brings.
    bool in_memory = false;
};

/// Keeps keys from being evicted until it is destroyed or reset, or its process ends. They can still be removed.
class [[nodiscard]] Hold : public detail::Handle<kvf_hold, kvf_hold_free> {
public:
    Hold() noexcept = default;
    /// Takes over a handle from the C ABI, which was made for `key_count` keys.
    Hold(kvf_hold *raw, size_t key_count) noexcept : Handle(raw), key_count_(key_count) {}

    /// How many leading keys it holds. That never changes.
    Result<size_t> count() const { return detail::get<size_t, size_t>(kvf_hold_count, get()); }

    /// How many leading keys a get would now find in memory. Under HoldOptions::in_memory, they stay there.
    Result<size_t> count_in_memory() const { return detail::get<size_t, size_t>(kvf_hold_count_in_memory, get()); }

    /// For each key, whether it is held. Under BindOptions::no_prefix, those after a miss are held too.
    Result<std::vector<bool>> held() const {
        std::vector<uint8_t> raw(key_count_);
        const auto convert = [&] { return std::vector<bool>(raw.begin(), raw.end()); };
        return detail::call_then<std::vector<bool>>(convert, kvf_hold_list, get(), raw.data(), raw.size());
    }

private:
    size_t key_count_ = 0;
};

/// Later releases may add values.
enum class KeyEventKind : uint32_t {
    /// The key's last part came.
    stored = KVF_KEY_STORED,
    /// The key left its last tier, or was removed or found damaged.
    evicted = KVF_KEY_EVICTED,
    /// The whole space was cleared. The event has no key.
    cleared = KVF_KEY_CLEARED,
};

struct KeyEvent {
    KeyEventKind kind;
    std::string key;

    using Raw = kvf_key_event;
    static KeyEvent from(const Raw &raw) { return {KeyEventKind(raw.kind), {raw.key, raw.key + raw.length}}; }
};

/// The changes to a space's keys since a cursor.
struct Feed {
    /// Oldest first. If they fill the capacity, there may be more.
    std::vector<KeyEvent> events;
    /// Where the next call goes on.
    uint64_t cursor;
    /// Changes since the given cursor are lost, and some of them may have been this space's.
    bool has_dropped;
};

/// One space of a store's keys, with this process's caches: see Store::bind. It keeps those and the store alive, and
/// its holds and transfers outlive it.
class Binding : public detail::Handle<kvf_binding, kvf_binding_free> {
public:
    using Handle::Handle;

    /// The SpaceInfo::id of its space.
    std::string space() const { return kvf_binding_space(get()); }

    /// Stores this process's layers and heads of each block under its key. A key that is there is only touched.
    ///
    /// The transfer ends when the engine may reuse its blocks, and every process can find the parts. It is one copy,
    /// with a position for each key, which fails with Status::no_room if all that could be evicted is held.
    Result<Transfer> put(const Keys &keys, const Ids &blocks, Order order = {},
                         const TransferOptions &options = {}) const {
        return start(kvf_binding_put, keys, blocks, 0, order, options);
    }

    /// The same, with layer n of this process's caches as stage n.
    Result<Transfer> put_by_layer(const Keys &keys, const Ids &blocks, Order order = {},
                                  const TransferOptions &options = {}) const {
        return start(kvf_binding_put, keys, blocks, KVF_COPY_BY_LAYER, order, options);
    }

    using Handle::get;

    /// Brings each key into its block, from the nearest tier. A position fails with Status::not_found for a miss, or
    /// with Status::corrupt for a damaged key, which is dropped. The others arrive.
    Result<Transfer> get(const Keys &keys, const Ids &blocks, Order order = {},
                         const TransferOptions &options = {}) const {
        return start(kvf_binding_get, keys, blocks, 0, order, options);
    }

    /// The same, with layer n of this process's caches as stage n.
    Result<Transfer> get_by_layer(const Keys &keys, const Ids &blocks, Order order = {},
                                  const TransferOptions &options = {}) const {
        return start(kvf_binding_get, keys, blocks, KVF_COPY_BY_LAYER, order, options);
    }

    /// Verifies keys into the memory tier: this process's layers and heads, or all if it has only layouts. Positions
    /// fail as those of `get` do, or with Status::no_room.
    Result<Transfer> prefetch(const Keys &keys, const TransferOptions &options = {}) const {
        const Order order = Order::none();
        return detail::start(options, kvf_binding_prefetch, get(), keys.bytes(), keys.lengths(), keys.size(),
                             order.kind, order.stream);
    }

    /// How many leading keys are there. It never waits for the disk, and does not count as a use of them.
    Result<size_t> match(const Keys &keys) const {
        return detail::get<size_t, size_t>(kvf_binding_match, get(), keys.bytes(), keys.lengths(), keys.size());
    }

    /// Likewise, whether each key is there.
    Result<std::vector<bool>> contains(const Keys &keys) const {
        std::vector<uint8_t> raw(keys.size());
        const auto convert = [&] { return std::vector<bool>(raw.begin(), raw.end()); };
        return detail::call_then<std::vector<bool>>(convert, kvf_binding_contains, get(), keys.bytes(), keys.lengths(),
                                                    keys.size(), raw.data());
    }

    /// Holds the leading keys that are there, or under BindOptions::no_prefix all that are. It never waits for the
    /// disk.
    Result<Hold> hold(const Keys &keys, const HoldOptions &options = {}) const {
        kvf_hold *made = nullptr;
        return detail::call_then<Hold>([&] { return Hold(made, keys.size()); }, kvf_binding_hold, get(), keys.bytes(),
                                       keys.lengths(), keys.size(),
                                       detail::flag(options.in_memory, KVF_HOLD_IN_MEMORY), &made);
    }

    /// Durably removes keys, held or not, and voids their puts in flight. A key that is not there is no error.
    Result<void> remove(const Keys &keys) const {
        return detail::call(kvf_binding_remove, get(), keys.bytes(), keys.lengths(), keys.size());
    }

    /// The same for all keys of the space, at a cost that does not depend on their number.
    Result<void> clear() const { return detail::call(kvf_binding_clear, get()); }

    /// What any process stored or evicted in this space since `cursor`, up to `capacity` events. Cursor 0 is when the
    /// first of the present processes opened the store.
    Result<Feed> feed(uint64_t cursor, size_t capacity = 1024) const {
        std::vector<kvf_key_event> events(capacity);
        auto info = detail::sized<kvf_feed_info>();
        const auto convert = [&] {
            Feed found{{}, info.cursor, info.has_dropped != 0};
            for (size_t index = 0; index < info.count; index++) found.events.push_back(KeyEvent::from(events[index]));
            return found;
        };
        return detail::call_then<Feed>(convert, kvf_binding_feed, get(), cursor, events.data(), capacity, &info);
    }

private:
    /// C takes the number of blocks on trust, and only 64-bit ids on the host.
    Result<Transfer> start(decltype(kvf_binding_put) *function, const Keys &keys, const Ids &blocks, uint32_t flags,
                           Order order, const TransferOptions &options) const {
        const auto refuse = [](const std::string &why) {
            return detail::fail<Transfer>(Error(Status::invalid_argument, why));
        };
        const Ids::View view = blocks.view();
        if (view.flags & KVF_IDS_ON_DEVICE) return refuse("blocks is a table on the device; a store needs host ids");
        if (view.count != keys.size())
            return refuse("there are " + std::to_string(view.count) + " blocks for " + std::to_string(keys.size()) +
                          " keys; give one for each");
        const auto *ids = static_cast<const int64_t *>(view.data);
        std::vector<int64_t> widened;
        if (view.dtype == Dtype::i32 && view.data) {
            const auto *narrow = static_cast<const int32_t *>(view.data);
            widened.assign(narrow, narrow + view.count);
            ids = widened.data();
        }
        return detail::start(options, function, get(), keys.bytes(), keys.lengths(), keys.size(), ids, flags,
                             order.kind, order.stream);
    }
};

KVFERRY_NAMESPACE_END

#endif
