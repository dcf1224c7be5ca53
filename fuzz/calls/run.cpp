// Sequences of C calls with any arguments that the header lets a caller get wrong. No call reports a bug or breaks the
// header's rules, every transfer can be ended, and all that was lent comes back.

#include <unistd.h>

#include <chrono>
#include <filesystem>
#include <fstream>
#include <thread>

#include "program.hpp"
#include "store.hpp"

namespace {

struct Folder {
    std::string path = std::filesystem::temp_directory_path() / "kvferry-calls-XXXXXX";

    Folder() {
        REQUIRE(mkdtemp(path.data()), path.c_str());
        save("/model.safetensors", 52,
             R"({"__metadata__":{"k":"v"},"w":{"dtype":"F16","shape":[3,4],"data_offsets":[0,24]},)"
             R"("e":{"dtype":"I8","shape":[0,4],"data_offsets":[24,24]},)"
             R"("q_scale":{"dtype":"F32","shape":[2,2],"data_offsets":[24,40]},)"
             R"("q":{"dtype":"F8_E4M3","shape":[3,4],"data_offsets":[40,52]}})");
        save("/model.fp8.safetensors", 12, R"({"x\n":{"dtype":"F8_E5M2","shape":[3,4],"data_offsets":[0,12]}})");
        std::ofstream(path + "/model.safetensors.index.json") << R"({"weight_map":{"w":"gone\u001b.safetensors"}})";
    }

    void save(const char *name, size_t payload_bytes, const std::string &header) const {
        const uint64_t length = header.size();
        std::ofstream(path + name).write(reinterpret_cast<const char *>(&length), sizeof length)
            << header << std::string(payload_bytes, '<');
    }

    ~Folder() { std::filesystem::remove_all(path); }
};

void end_transfers(Program &p) {
    for (const kvf_transfer *transfer : p.transfers.live) kvf_transfer_cancel(transfer, nullptr);
    for (const kvf_transfer *transfer : p.transfers.live) {
        const kvf_status status = kvf_transfer_wait(transfer, 30'000'000'000, nullptr);
        REQUIRE(status != KVF_ERROR_TIMEOUT && status != KVF_ERROR_INTERNAL, "a cancelled transfer did not end well");
    }
}

int run_steps(const uint8_t *data, size_t count) {
    Program p(data, count);
    for (const Step step : {create_context, parse_layout, allocate_cache, parse_layout, allocate_cache}) step(p);
    while (!p.input.empty()) {
        const auto &steps =
            *p.input.one_of({&transfer_steps, &memory_steps, &feature_steps, &checkpoint_steps, &store::steps});
        steps[p.input.below(steps.size())](p);
    }
    end_transfers(p);
    return p.proved;
}

}  // namespace

const std::string &folder() {
    static const Folder folder;
    return folder.path;
}

// Returns how many copies were proved right.
extern "C" int run_calls(const uint8_t *data, size_t count) {
    const int proved = run_steps(data, count);
    for (int naps = 0; lent > 0; ++naps) {
        REQUIRE(naps < 300'000, "every handle is freed, but a release callback has not run");
        std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
    for (const char *name : {"/a.kvf", "/b.kvf"}) unlink((folder() + name).c_str());
    store::remove_folders();
    return proved;
}
