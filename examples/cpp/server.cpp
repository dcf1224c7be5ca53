// kvferry inside an inference server, whose engine owns its GPU memory and its stream.
//
// Each request thread puts its blocks into a store layer by layer as they are computed. Later it gets them into other
// blocks, and decodes each layer as soon as that has arrived. prefix_cache.cpp adds real keys, a scheduler and misses.

#include <cstdlib>
#include <filesystem>
#include <future>
#include <iostream>

#include <kvferry.hpp>

#include "engine.hpp"

namespace kf = kvferry;

/// Serves one thread's requests, and returns how many elements came back wrong. All threads share `kv`, with no lock.
static size_t serve(const Engine &engine, const kf::Binding &kv, int thread) {
    engine.enter();
    std::vector<int> first_blocks, later_blocks;
    for (int index = 0; index < blocks_per_request; index++) {
        first_blocks.push_back(2 * index * threads + thread);
        later_blocks.insert(later_blocks.begin(), (2 * index + 1) * threads + thread);
    }
    kf::TransferOptions held, urgent;
    held.held = true;     // Each layer waits until it is said to be ready.
    urgent.priority = 1;  // A request is waiting, so this overtakes puts.
    const auto after_engine = kf::Order::after(engine.stream());

    size_t wrong = 0;
    for (int request = thread; request < threads * requests_per_thread; request += threads) {
        kf::Keys keys;
        for (const int block : first_blocks) keys.push_back(std::to_string(request) + "/" + std::to_string(block));

        const auto put = kv.put_by_layer(keys, first_blocks, kf::Order::none(), held);
        for (uint32_t layer = 0; layer < layers; layer++) {
            engine.prefill(request, layer, first_blocks);
            put.ready(layer, after_engine);
        }
        put.wait();  // Now the scheduler may give `first_blocks` to another request.

        const auto get = kv.get_by_layer(keys, later_blocks, after_engine, urgent);
        for (uint32_t layer = 0; layer < layers; layer++) {
            get.wait_stage_stream(layer, engine.stream());  // The stream waits, not this thread.
            engine.decode(thread, layer, later_blocks);
        }
        get.wait();  // Only the end says that nothing failed.
        wrong += engine.count_wrong(thread, request);
    }
    return wrong;
}

static size_t run(const std::string &folder) {
    const Engine engine;
    // The engine's memory must outlive every transfer, on the way out of an exception too.
    const struct Drained : kf::Context {
        ~Drained() { drain(); }
    } context{kf::Context::create(0)};
    const kf::Geometry geometry{gpu_blocks, layers, 2, tokens, heads, dim};
    const auto layout = kf::Layout::parse("layer / kv block token head dim", kf::Dtype::bf16, geometry);
    const auto store = kf::Store::open(context, folder, {/*memory_bytes*/ 64 << 20, /*disk_bytes*/ 256 << 20});
    const auto kv = store.bind("example-model@1", {context.borrow(layout, engine.pointers(), layer_bytes)});

    std::vector<std::future<size_t>> workers;
    for (int thread = 0; thread < threads; thread++)
        workers.push_back(std::async(std::launch::async, [&, thread] { return serve(engine, kv, thread); }));
    size_t wrong = 0;
    for (auto &worker : workers) wrong += worker.get();
    std::cout << store.stats().at("memory_hits") << " blocks came back, with " << wrong << " elements wrong\n";
    return wrong;
}

int main() try {
    // A real server names the same folder at each start, and finds its blocks again.
    std::string folder = std::filesystem::temp_directory_path() / "kvferry-XXXXXX";
    if (!mkdtemp(folder.data())) throw std::runtime_error("cannot make " + folder);
    const size_t wrong = run(folder);
    std::filesystem::remove_all(folder);
    return wrong == 0 ? 0 : 1;
} catch (const std::exception &error) {
    std::cerr << error.what() << '\n';
    return 1;
}
