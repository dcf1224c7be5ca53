// Stores: KV blocks under keys, within a budget of memory and of disk, for every process on one machine.

#ifndef KVFERRY_STORE_HPP
#define KVFERRY_STORE_HPP

#include <map>

#include "binding.hpp"
#include "context.hpp"

KVFERRY_NAMESPACE_BEGIN

struct StoreOptions {
    /// The budget of each tier, where 0 turns it off. The default keeps the store's own, which for a new store is 0.
    /// With neither given, the store must exist.
    std::optional<uint64_t> memory_bytes = {}, disk_bytes = {};
    /// How this process keeps what it puts. It reads both kinds.
    Codec codec = Codec::lossless;
    /// Opens a store whose index is damaged, with what can be saved of it.
    bool repair = false;
};

/// One of the caches that a space has under each key, as this process has it. Its cache or layout must live until the
/// bind returns.
class Member {
public:
    /// A cache in host or GPU memory, to put blocks from and get them into.
    Member(const Cache &cache) noexcept : cache_(cache.get()) {}
    /// Only the dtype and the geometry, for a process that does not have the cache, such as a scheduler.
    Member(const Layout &layout) noexcept : layout_(layout.get()) {}

    /// Tells it from the space's other caches. The default is "".
    Member &named(Text name) { return name_ = std::move(name), *this; }
    /// Says that its layers are those from `first` on, of the model's `total`.
    Member &layers(uint64_t first, uint64_t total) { return first_layer_ = first, total_layers_ = total, *this; }
    /// Likewise for its heads.
    Member &heads(uint64_t first, uint64_t total) { return first_head_ = first, total_heads_ = total, *this; }

    /// The C form, which points into this object.
    kvf_member raw() const noexcept {
        auto member = detail::sized<kvf_member>();
        member.name = name_.c_str();
        member.cache = cache_;
        member.layout = layout_;
        member.first_layer = first_layer_;
        member.total_layers = total_layers_;
        member.first_head = first_head_;
        member.total_heads = total_heads_;
        return member;
    }

private:
    const kvf_cache *cache_ = nullptr;
    const kvf_layout *layout_ = nullptr;
    Text name_;
    uint64_t first_layer_ = 0, total_layers_ = 0, first_head_ = 0, total_heads_ = 0;
};

struct BindOptions {
    /// Whose GPU and threads move the blocks. The default is the store's context.
    const Context *context = nullptr;
    /// The keys of a call are no prefix, as for a sliding window or Mamba's state: each is held and evicted on its own.
    bool no_prefix = false;
};

/// One space of a store.
struct SpaceInfo {
    /// 32 hexadecimal digits, which depend on the identity and the geometry alone.
    std::string id;
    /// Long ones are cut. The geometry is for people.
    std::string identity, geometry;
    /// The values of one key, as an engine holds them.
    uint64_t block_bytes;
    /// The keys that are there, and their room, each counted once.
    uint64_t keys, stored_bytes;
    /// Its blocks in each tier.
    uint64_t memory_bytes, disk_bytes;

    using Raw = kvf_space;
    static SpaceInfo from(const Raw &raw) {
        return {raw.id,   raw.identity,     raw.geometry,     raw.block_bytes,
                raw.keys, raw.stored_bytes, raw.memory_bytes, raw.disk_bytes};
    }
};

struct StoreVerifyOptions {
    /// Drops or mends what is damaged.
    bool repair = false;
    /// Runs on the calling thread after each batch of blocks. It must not throw.
    std::function<void(uint64_t done_bytes, uint64_t total_bytes)> progress = {};
};

/// What Store::verify found.
struct Verification {
    /// The parts of keys that were read, and their bytes.
    uint64_t parts, bytes;
    /// Those of them that are damaged, or could not be read.
    uint64_t damaged_parts;
    /// The records of the index file that are damaged, and one more if its header is.
    uint64_t damaged_records;

    using Raw = kvf_store_verification;
    static Verification from(const Raw &raw) { return {raw.parts, raw.bytes, raw.damaged_parts, raw.damaged_records}; }
};

/// A folder of KV blocks under keys, and the memory that all its processes share. Bindings, holds and transfers keep it
/// open. Destroying it, and the last of those, waits for a flush and only logs its failure, which `flush` reports.
class Store : public detail::Handle<kvf_store, kvf_store_free> {
public:
    using Handle::Handle;

    /// Opens the store in `folder`, or makes one if that is new or empty. `context` logs its warnings. Smaller budgets
    /// than before keep the most useful keys. While other processes have it open, theirs stand.
    static Result<Store> open(const Context &context, const Text &folder, const StoreOptions &options = {}) {
        if (options.codec != Codec::none && options.codec != Codec::lossless)
            return detail::fail<Store>(Error(Status::invalid_argument, "options.codec is neither none nor lossless"));
        auto raw = detail::sized<kvf_store_options>();
        raw.flags = detail::flag(options.codec == Codec::none, KVF_STORE_NO_CODEC) |
                    detail::flag(options.repair, KVF_STORE_REPAIR);
        return detail::get<Store>(kvf_store_open, context.get(), folder.path(),
                                  options.memory_bytes.value_or(KVF_KEEP_BUDGET),
                                  options.disk_bytes.value_or(KVF_KEEP_BUDGET), &raw);
    }

    /// What the open did otherwise than it was asked, or had to drop. The context has logged the same.
    std::vector<std::string> warnings() const {
        std::vector<std::string> lines;
        while (const char *line = kvf_store_warning(get(), lines.size())) lines.emplace_back(line);
        return lines;
    }

    /// The keys of one model. `identity` names all that the values depend on, such as the weights.
    ///
    /// It and the members' names, dtypes and whole geometry make the space. Layouts, shards and the members' order do
    /// not. The first bind of a cache on a GPU pins the memory tier, and any other is cheap.
    Result<Binding> bind(const Text &identity, Span<Member> members, const BindOptions &options = {}) const {
        // C would read an empty handle as the default.
        if (options.context && !*options.context)
            return detail::fail<Binding>(Error(Status::invalid_argument, "options.context is an empty Context"));
        std::vector<kvf_member> listed;
        for (const Member &member : members) listed.push_back(member.raw());
        auto raw = detail::sized<kvf_bind_options>();
        raw.context = options.context ? options.context->get() : nullptr;
        raw.flags = detail::flag(options.no_prefix, KVF_BIND_NO_PREFIX);
        return detail::get<Binding>(kvf_store_bind, get(), identity.c_str(), listed.data(), listed.size(), &raw);
    }

    /// Makes what any process has put last through a power cut. It does not wait for puts in flight. It fails with
    /// Status::io if the disk does, and with Status::timeout once that has been stalled for 10 seconds.
    Result<void> flush() const { return detail::call(kvf_store_flush, get()); }

    /// Durably removes all keys of the space with this SpaceInfo::id.
    Result<void> clear(const std::string &space) const {
        return detail::call(kvf_store_clear, get(), Text(space).c_str());
    }

    /// The same for every space.
    Result<void> clear_all() const { return detail::call(kvf_store_clear, get(), nullptr); }

    /// Reads and checks every block on disk, and the index file. Damage is a finding, not a failure.
    Result<Verification> verify(StoreVerifyOptions options = {}) const {
        auto raw = detail::sized<kvf_store_verify_options>();
        raw.flags = detail::flag(options.repair, KVF_STORE_REPAIR);
        if (options.progress) {
            raw.progress_user_data = &options;
            raw.progress = [](void *held, uint64_t done, uint64_t total) noexcept {
                static_cast<StoreVerifyOptions *>(held)->progress(done, total);
                return 0;
            };
        }
        return detail::describe<Verification>(kvf_store_verify, get(), &raw);
    }

    /// Every figure at one time, by its name, such as "keys" or "disk_hits". The counters are those of all its
    /// processes, and outlive a restart.
    Result<std::map<std::string, uint64_t>> stats() const {
        size_t count = 0;
        kvf_error *error = nullptr;
        std::map<std::string, uint64_t> figures;
        if (kvf_store_stats(get(), nullptr, 0, &count, &error) != KVF_OK)
            return detail::fail<decltype(figures)>(Error::adopt(error));
        std::vector<kvf_sample> raw(count);
        const auto convert = [&] {
            for (const auto &each : raw) figures.emplace(each.name, each.value);
            return std::move(figures);
        };
        return detail::call_then<decltype(figures)>(convert, kvf_store_stats, get(), raw.data(), raw.size(), &count);
    }

    /// The same as a page for Prometheus. Each name starts with "kvferry_store_".
    Result<std::string> prometheus_text() const {
        // Figures gain digits between two calls.
        constexpr size_t spare_bytes = 256;
        std::string text;
        size_t length = 0;
        do {
            text.resize(length + spare_bytes);
            kvf_error *error = nullptr;
            if (kvf_store_render(get(), text.data(), text.size(), &length, &error) != KVF_OK)
                return detail::fail<std::string>(Error::adopt(error));
        } while (length >= text.size());
        return text.substr(0, length);
    }

    /// The spaces that have any part of a key, the newest first.
    Result<std::vector<SpaceInfo>> spaces() const {
        std::vector<kvf_space> raw;
        size_t count = 0;
        // Other processes add spaces between two calls.
        do {
            raw.resize(count);
            kvf_error *error = nullptr;
            if (kvf_store_spaces(get(), raw.data(), raw.size(), &count, &error) != KVF_OK)
                return detail::fail<std::vector<SpaceInfo>>(Error::adopt(error));
        } while (count > raw.size());
        std::vector<SpaceInfo> found;
        for (size_t index = 0; index < count; index++) found.push_back(SpaceInfo::from(raw[index]));
        return Result<std::vector<SpaceInfo>>(std::move(found));
    }
};

KVFERRY_NAMESPACE_END

#endif
