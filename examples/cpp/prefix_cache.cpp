// A server's prefix cache, as docs/prefix-cache.md explains it. So that it runs anywhere, its scheduler and its ranks
// share one process, and its model is a few lines on the CPU.

#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <thread>

#include <kvferry.hpp>

#include "sha256.hpp"

namespace kf = kvferry;

namespace {

constexpr uint64_t engine_blocks = 16, layers = 4, block_tokens = 16, total_heads = 4, dim = 64;
constexpr const char *identity = "example-model@1";

kf::Layout layout_of(uint64_t heads) {
    const kf::Geometry geometry{engine_blocks, layers, 2, block_tokens, heads, dim};
    return kf::Layout::parse("layer block head kv token dim", kf::Dtype::bf16, geometry);
}

struct Request {
    std::vector<int32_t> tokens;
    kf::Keys keys;
    /// The engine's block for each key.
    std::vector<int64_t> blocks;
};

/// Stands in for one rank's share of the model. As in a real one, each block depends on all before it.
struct Model {
    static constexpr uint64_t head_elements = 2 * block_tokens * dim;

    uint64_t first_head, heads;
    std::vector<uint16_t> values = std::vector<uint16_t>(layers * engine_blocks * heads * head_elements);

    /// Computes one layer of a request's blocks, from `first_block` on.
    void compute(uint32_t layer, const Request &request, size_t first_block) {
        for (size_t index = first_block; index < request.blocks.size(); index++) {
            for (uint64_t head = 0; head < heads; head++) {
                const auto start_of = [&](int64_t block) {
                    return &values[((layer * engine_blocks + block) * heads + head) * head_elements];
                };
                const uint64_t before = index > 0 ? *start_of(request.blocks[index - 1]) : first_head + head;
                const auto value = uint16_t(31 * before + request.tokens[index * block_tokens] + layer);
                std::fill_n(start_of(request.blocks[index]), head_elements, value);
            }
        }
    }
};

kf::Keys keys_of(const std::vector<int32_t> &tokens, const std::string &salt) {
    kf::Keys keys;
    std::string key = sha256(salt);
    // The last token is always computed, for its logits, so its block gets no key.
    for (size_t start = 0; start + block_tokens < tokens.size(); start += block_tokens) {
        key = sha256(key.append(reinterpret_cast<const char *>(&tokens[start]), block_tokens * sizeof(int32_t)));
        keys.push_back(key);
    }
    return keys;
}

/// A store that is full of held keys, or busy, costs hits and not the request: this gives an empty handle, or 0.
template <class Call>
auto or_nothing(Call call) -> decltype(call()) {
    try {
        return call();
    } catch (const kf::Error &error) {
        if (error.status() != kf::Status::no_room && error.status() != kf::Status::busy) throw;
        return {};
    }
}

/// The scheduler's claim on the cached start of a prompt.
class Claim {
public:
    Claim(const kf::Binding &scheduler, const kf::Keys &keys) {
        hold_ = or_nothing([&] { return scheduler.hold(keys, {/*in_memory*/ true}); });
        if (hold_) prefetch_ = or_nothing([&] { return scheduler.prefetch(keys.first(hold_.count())); });
    }

    /// How many leading blocks are in memory to stay, or nothing while the disk is being read.
    std::optional<size_t> cached_blocks() const {
        if (!prefetch_) return 0;
        try {
            if (!prefetch_.poll()) return std::nullopt;
        } catch (const kf::Error &) {
            // It has ended, and the keys that did not arrive are not counted.
        }
        return or_nothing([&] { return hold_.count_in_memory(); });
    }

private:
    kf::Hold hold_;
    kf::Transfer prefetch_;
};

/// Waits for the end of a put or a get, and counts the leading keys that arrived.
size_t count_arrived(const kf::Transfer &transfer, size_t keys) {
    if (!transfer) return 0;
    try {
        transfer.wait();
        return keys;
    } catch (const kf::Error &error) {
        if (error.status() == kf::Status::cuda) throw;  // The engine is lost too.
        const auto statuses = transfer.statuses(0, keys);
        const auto has_failed = [](kf::Status status) { return status != kf::Status::ok; };
        return size_t(std::find_if(statuses.begin(), statuses.end(), has_failed) - statuses.begin());
    }
}

/// Computes what follows the `cached` blocks, each layer as it arrives. Returns how many of them were good.
size_t prefill(const kf::Binding &kv, Model &model, const Request &request, size_t cached) {
    const auto blocks = kf::Ids::view(request.blocks.data(), cached);
    const auto get = or_nothing([&] { return kv.get_by_layer(request.keys.first(cached), blocks); });
    for (uint32_t layer = 0; layer < layers; layer++) {
        try {
            if (get) get.wait_stage(layer);
        } catch (const kf::Error &) {
            // The end tells which keys failed. The layer still runs, since the other ranks wait for this one.
        }
        model.compute(layer, request, cached);
    }
    return count_arrived(get, cached);
}

class Server {
public:
    Server(const std::string &folder, uint64_t rank_count) : context(kf::Context::create(kf::no_device)) {
        store = kf::Store::open(context, folder, {/*memory_bytes*/ 64 << 20, /*disk_bytes*/ 256 << 20});
        scheduler = store.bind(identity, {layout_of(total_heads)});

        const uint64_t heads = total_heads / rank_count;
        for (uint64_t rank = 0; rank < rank_count; rank++) {
            auto &values = models.emplace_back(Model{rank * heads, heads}).values;
            const auto cache = context.borrow(layout_of(heads), {values.data()}, values.size() * sizeof(uint16_t));
            ranks.push_back(store.bind(identity, {kf::Member(cache).heads(rank * heads, total_heads)}));
        }
    }

    ~Server() {
        try {
            context.drain();  // After this, nothing reads or writes the engine's memory.
            store.flush();
        } catch (const kf::Error &error) {
            std::cerr << "the next start may find fewer keys: " << error.what() << '\n';
        }
    }

    /// Fills the request's blocks on every rank, and returns how many came from the store.
    size_t serve(const Request &request, size_t cached) {
        size_t good = cached;
        for (size_t rank = 0; rank < ranks.size(); rank++)
            good = std::min(good, prefill(ranks[rank], models[rank], request, cached));
        if (good < cached) {
            for (Model &model : models)
                for (uint32_t layer = 0; layer < layers; layer++) model.compute(layer, request, good);
        }
        for (const kf::Binding &kv : ranks)
            count_arrived(or_nothing([&] { return kv.put(request.keys, request.blocks); }), request.keys.size());
        return good;
    }

    std::vector<Model> models;
    kf::Context context;
    kf::Store store;
    kf::Binding scheduler;
    std::vector<kf::Binding> ranks;
};

/// Serves a prompt of 5 blocks and a token, of which the last 2 blocks depend on `ending`. It fails unless `expected`
/// blocks come from the store, and all are as a model with no cache computes them.
void try_prompt(Server &server, int32_t ending, size_t expected, bool loses_a_key = false) {
    Request request{std::vector<int32_t>(5 * block_tokens + 1, ending), {}, {9, 4, 7, 0, 12}};
    std::iota(request.tokens.begin(), request.tokens.begin() + 3 * block_tokens, 100);
    request.keys = keys_of(request.tokens, "tenant 1");
    for (Model &model : server.models) std::fill(model.values.begin(), model.values.end(), 0);

    const Claim claim(server.scheduler, request.keys);
    std::optional<size_t> cached;
    while (!(cached = claim.cached_blocks())) std::this_thread::yield();  // A real one schedules others meanwhile.
    if (loses_a_key) server.scheduler.remove(request.keys.after(2).first(1));
    const size_t good = server.serve(request, *cached);

    std::cout << server.ranks.size() << " ranks got " << good << " of 5 blocks from the store\n";
    if (good != expected) throw std::runtime_error("expected " + std::to_string(expected));
    for (const Model &model : server.models) {
        Model plain{model.first_head, model.heads};
        for (uint32_t layer = 0; layer < layers; layer++) plain.compute(layer, request, 0);
        if (plain.values != model.values) throw std::runtime_error("the blocks are wrong");
    }
}

}  // namespace

int main() try {
    std::string folder = std::filesystem::temp_directory_path() / "kvferry-XXXXXX";
    if (!mkdtemp(folder.data())) throw std::runtime_error("cannot make " + folder);
    {
        Server server(folder, 2);
        try_prompt(server, 1, 0);
        try_prompt(server, 2, 3);
        try_prompt(server, 1, 2, /*loses_a_key*/ true);
    }
    {
        Server restarted(folder, 4);
        try_prompt(restarted, 1, 5);
    }
    std::filesystem::remove_all(folder);
} catch (const std::exception &error) {
    std::cerr << error.what() << '\n';
    return 1;
}
