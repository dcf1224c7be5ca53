// Loads one tensor-parallel rank of a Llama-shaped model into an engine's own F16 parameters, with QKV fused, and gate
// and up too. docs/loading-a-rank.md explains it.
//
// Usage: load_rank MODEL HEADS RANK RANKS [FOLDER]
//
// HEADS is `num_attention_heads` in the model's config.json. With FOLDER, each parameter's bytes are written there.

#include <filesystem>
#include <fstream>
#include <iostream>
#include <map>
#include <set>

#include <kvferry.hpp>

namespace kf = kvferry;

// Stands in for the engine, which owns its parameters.
struct Engine {
    kf::Context context;
    kf::Tier tier;
    std::map<std::string, kf::Buffer> parameters = {};

    // An engine with an allocator of its own would return context.borrow(pointer, bytes).
    const kf::Buffer &allocate(const std::string &name, uint64_t bytes) {
        return parameters[name] = context.allocate(bytes, tier);
    }
};

Engine start_engine() {
    try {
        return {kf::Context::create(0), kf::Tier::device};
    } catch (const kf::Error &error) {
        if (error.status() != kf::Status::no_gpu) throw;
        return {kf::Context::create(kf::no_device), kf::Tier::system};
    }
}

// This rank's share of one stored tensor.
struct Part {
    std::string name;
    kf::Shard shard;
};

// Collects a rank's parameters into one upload.
class Loader {
public:
    Loader(Engine &engine, const kf::Checkpoint &checkpoint)
        : engine_(engine), upload_(kf::Upload::create(engine.context, checkpoint)) {
        for (size_t index = 0; index < checkpoint.size(); index++) {
            const auto tensor = checkpoint.tensor(index);
            stored_.emplace(tensor.name, tensor);
        }
    }

    bool has(const std::string &name) const { return stored_.count(name) != 0; }

    const kf::TensorInfo &stored(const std::string &name) const {
        if (!has(name)) throw std::runtime_error("the checkpoint has no " + name);
        return stored_.at(name);
    }

    // Allocates a parameter, and enqueues its parts one after another.
    void add(const std::string &parameter, const std::vector<Part> &parts) {
        uint64_t bytes = 0;
        for (const Part &part : parts) bytes += bytes_of(part);

        kf::EntryOptions entry;
        entry.buffer = &engine_.allocate(parameter, bytes);
        entry.cast.dtype = kf::Dtype::f16;
        for (const Part &part : parts) {
            entry.shard = part.shard;
            entry.scale = scale_of(part.name);
            upload_.enqueue(part.name, entry);
            entry.offset += bytes_of(part);
            used_.insert({part.name, entry.scale.value_or(part.name)});
        }
    }

    void finish() const {
        size_t unused = 0;
        for (const auto &tensor : stored_) unused += !used_.count(tensor.first);
        if (unused > 0) std::cerr << "warning: this model has no place for " << unused << " of the stored tensors\n";
        upload_.finish();
    }

private:
    uint64_t bytes_of(const Part &part) const {
        uint64_t elements = 1;
        for (const uint64_t extent : stored(part.name).shape) elements *= extent;
        return elements / part.shard.ranks * kf::size_of(kf::Dtype::f16);
    }

    std::optional<std::string> scale_of(const std::string &name) const {
        const kf::Dtype dtype = stored(name).dtype;
        if (dtype != kf::Dtype::f8_e4m3 && dtype != kf::Dtype::f8_e5m2) return std::nullopt;
        for (const char *suffix : {"_scale", "_scale_inv"})
            if (has(name + suffix)) return name + suffix;
        throw std::runtime_error(name + " is FP8, but has no scale under a name that this program knows");
    }

    Engine &engine_;
    kf::Upload upload_;
    std::map<std::string, kf::TensorInfo> stored_;
    std::set<std::string> used_;
};

// Where there are fewer KV heads than ranks, neighbouring ranks load the same one.
kf::Shard kv_shard(uint64_t kv_heads, uint64_t rank, uint64_t ranks) {
    if (kv_heads % ranks == 0) return {0, rank, ranks};
    if (ranks % kv_heads == 0) return {0, rank / (ranks / kv_heads), kv_heads};
    throw std::runtime_error("neither the KV heads nor the ranks are a multiple of the other");
}

uint64_t count_kv_heads(const Loader &loader, uint64_t heads) {
    const uint64_t q_rows = loader.stored("model.layers.0.self_attn.q_proj.weight").shape.at(0);
    const uint64_t k_rows = loader.stored("model.layers.0.self_attn.k_proj.weight").shape.at(0);
    if (heads == 0 || q_rows < heads || q_rows % heads != 0 || k_rows == 0 || k_rows % (q_rows / heads) != 0)
        throw std::runtime_error("the model does not have that many heads");
    return k_rows / (q_rows / heads);
}

void add_llama(Loader &loader, uint64_t heads, uint64_t rank, uint64_t ranks) {
    // kvferry checks that the rows divide, but does not know that a head must stay whole.
    if (heads % ranks != 0) throw std::runtime_error("the heads are not a multiple of the ranks");
    const kf::Shard rows{0, rank, ranks}, columns{1, rank, ranks}, whole{0, 0, 1};
    const kf::Shard kv_rows = kv_shard(count_kv_heads(loader, heads), rank, ranks);

    loader.add("embedding", {{"model.embed_tokens.weight", rows}});
    loader.add("norm", {{"model.norm.weight", whole}});
    // A tied head is not stored: the engine multiplies by the embedding, which is sharded the same way.
    if (loader.has("lm_head.weight")) loader.add("head", {{"lm_head.weight", rows}});

    for (int index = 0;; index++) {
        const std::string layer = std::to_string(index) + ".";
        const auto weight = [&](const char *module) { return "model.layers." + layer + module + ".weight"; };
        if (!loader.has(weight("input_layernorm"))) break;

        loader.add(layer + "attention_norm", {{weight("input_layernorm"), whole}});
        loader.add(layer + "qkv", {{weight("self_attn.q_proj"), rows},
                                   {weight("self_attn.k_proj"), kv_rows},
                                   {weight("self_attn.v_proj"), kv_rows}});
        loader.add(layer + "o", {{weight("self_attn.o_proj"), columns}});
        loader.add(layer + "mlp_norm", {{weight("post_attention_layernorm"), whole}});
        loader.add(layer + "gate_up", {{weight("mlp.gate_proj"), rows}, {weight("mlp.up_proj"), rows}});
        loader.add(layer + "down", {{weight("mlp.down_proj"), columns}});
    }
}

void write_parameters(const Engine &engine, const std::filesystem::path &folder) {
    std::filesystem::create_directories(folder);
    for (const auto &[name, buffer] : engine.parameters) {
        std::string bytes(buffer.info().bytes, '\0');
        kf::copy_bytes(engine.context, buffer.info().pointer, bytes.data(), bytes.size()).wait();
        std::ofstream file(folder / name, std::ios::binary);
        if (!(file << bytes << std::flush)) throw std::runtime_error("cannot write " + (folder / name).string());
    }
}

uint64_t number(const std::string &text) {
    if (text.empty() || text.size() > 9 || text.find_first_not_of("0123456789") != std::string::npos)
        throw std::runtime_error("HEADS, RANK and RANKS must be numbers of up to 9 digits");
    return std::stoull(text);
}

int main(int count, char **arguments) try {
    if (count != 5 && count != 6) throw std::runtime_error("usage: load_rank MODEL HEADS RANK RANKS [FOLDER]");
    const uint64_t heads = number(arguments[2]), rank = number(arguments[3]), ranks = number(arguments[4]);
    if (rank >= ranks) throw std::runtime_error("RANK must be below RANKS");

    const auto checkpoint = kf::Checkpoint::open(arguments[1]);
    for (const std::string &warning : checkpoint.warnings()) std::cerr << "warning: " << warning << '\n';

    Engine engine = start_engine();
    Loader loader(engine, checkpoint);
    add_llama(loader, heads, rank, ranks);
    loader.finish();

    uint64_t bytes = 0;
    for (const auto &parameter : engine.parameters) bytes += parameter.second.info().bytes;
    std::cout << "rank " << rank << " of " << ranks << ": " << engine.parameters.size() << " parameters, " << bytes
              << " bytes of " << kf::to_string(engine.tier) << " memory\n";
    if (count == 6) write_parameters(engine, arguments[5]);
} catch (const std::exception &error) {
    std::cerr << error.what() << '\n';
    return 1;
}
