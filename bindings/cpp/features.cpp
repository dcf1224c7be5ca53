// Block files, checkpoints, exports and imports, on the host.

#include <fcntl.h>
#include <unistd.h>

#include <fstream>

#include "check.hpp"

TEST(a_block_file_survives_reopening) {
    const auto context = host_context();
    const HostCache src(context, nhd, true), dst(context, nhd, false);
    const auto path = scratch() / "blocks";
    const auto layout = OK(src.cache.layout());
    kf::CreateOptions create;
    create.identity = "model";
    create.part_layers = 1;
    auto file = OK(kf::File::create(path, layout, create));
    FAILS(invalid_argument, "1 tags for 2 ids", context.copy(src.cache.blocks({0, 1}), file.blocks({2, 3}).tags({7})));
    RUN(context.copy(src.cache.blocks({0, 1}), file.blocks({2, 3}).tags({7, 8})));
    OK(file.discard({3}));
    OK(file.flush());
    FAILS(busy, "", kf::File::open(path));
    OK(file.close());

    kf::OpenOptions open;
    open.identity = "another";
    CHECK(error_of([&] { return kf::File::open(path, open); }));
    FAILS(invalid_argument, "path", kf::File::open(path.string() + '\0'));
    open.identity = "model";
    open.read_only = true;
    file = OK(kf::File::open(path, open));
    const auto info = OK(file.file_info());
    CHECK(info.identity == "model" && info.part_layers == 1 && info.part_heads == 2 && OK(file.info()).read_only);
    const auto entries = OK(file.list(2, 2));
    CHECK(entries[0].state == kf::BlockState::complete && entries[0].tag == 7u);
    CHECK(entries[1].state == kf::BlockState::empty && !entries[1].tag);
    RUN(context.copy(file.blocks({2}).tags({7}), dst.cache.blocks({1})));
    CHECK(dst.block(1) == src.block(0));
}

TEST(a_plain_file_is_a_cache) {
    const auto context = host_context();
    const HostCache src(context, nhd, true);
    const int descriptor = open((scratch() / "plain").c_str(), O_RDWR | O_CREAT, 0600);
    CHECK(ftruncate(descriptor, 10 + 2 * cache_elements) == 0);
    const auto file = OK(kf::File::from_descriptor(descriptor, 10, OK(src.cache.layout())));
    RUN(context.copy(src.cache.blocks({2}), file.blocks({0})));
    std::vector<uint16_t> stored(block_elements);
    CHECK(pread(descriptor, stored.data(), 2 * stored.size(), 10) > 0 && stored == src.block(2));
    close(descriptor);
}

static kf::Checkpoint small_checkpoint() {
    const std::string header = R"({"__metadata__":{"k":"v"},"w":{"dtype":"F32","shape":[2,3],"data_offsets":[0,24]},)"
                               R"("n":{"dtype":"U8","shape":[],"data_offsets":[24,25]}})";
    const uint64_t length = header.size();
    const float values[] = {1, 2, 3, 4, 5, 6};
    const auto path = scratch() / "model.safetensors";
    std::ofstream file(path, std::ios::binary);
    file.write(reinterpret_cast<const char *>(&length), sizeof length) << header;
    file.write(reinterpret_cast<const char *>(values), sizeof values) << 'x' << std::flush;
    return OK(kf::Checkpoint::open(path));
}

TEST(a_checkpoint_is_described_and_loaded) {
    const auto checkpoint = small_checkpoint();
    const auto stored = OK(checkpoint.tensor(OK(checkpoint.find("w"))));
    CHECK(checkpoint.size() == 2 && stored.name == "w" && stored.dtype_name == "F32" && stored.bytes == 24);
    CHECK(stored.shape == std::vector<uint64_t>{2, 3} && stored.tier == kf::Tier::file);
    CHECK(checkpoint.metadata_size() == 1 &&
          OK(checkpoint.metadata(0)) == std::pair<std::string, std::string>("k", "v"));
    FAILS(not_found, "absent", checkpoint.find("absent"));
    CHECK(!error_of([&] { return checkpoint.find("absent"); })->code());
    const auto missing = error_of([] { return kf::Checkpoint::open("no such file.safetensors"); });
    CHECK(missing->code() == std::errc::no_such_file_or_directory);

    const auto context = host_context();
    const auto upload = OK(kf::Upload::create(context, checkpoint));
    OK(upload.enqueue_all({kf::Dtype::bf16, true}));
    float column[5] = {};
    const auto mine = OK(context.borrow(column, sizeof column));
    OK(upload.enqueue("w", {"column", {{0, 2}, {1, 1}}, {}, &mine, 4, {8, 4}}));
    uint64_t last_done = 0;
    auto tensors = OK(
        upload.finish({}, {kf::Tier::system, true, [&](uint64_t done, uint64_t) { return last_done = done, true; }}));
    CHECK(tensors.size() == 3 && OK(tensors.find("column")) == 2 && last_done > 0);
    CHECK(column[0] == 0 && column[1] == 2 && column[2] == 0 && column[3] == 5);
    CHECK(OK(tensors.tensor(1)).dtype == kf::Dtype::u8 && OK(tensors.tensor(1)).shape.empty());

    const auto loaded = OK(tensors.tensor(0));
    CHECK(loaded.dtype == kf::Dtype::bf16 && loaded.strides == std::vector<uint64_t>{6, 2});
    struct Legacy {
        void *data, *rest_of_tensor[5], *manager;
        void (*deleter)(Legacy *);
    } *const exported = static_cast<Legacy *>(OK(tensors.export_dlpack(0, true)));
    CHECK(exported->data == loaded.pointer);
    exported->deleter(exported);
    const auto place = OK(tensors.buffer(0));
    tensors.reset();
    CHECK(static_cast<char *>(OK(place.first.info()).pointer) + place.second == loaded.pointer);
    CHECK(static_cast<uint16_t *>(loaded.pointer)[1] == 0x4000);
}

TEST(an_upload_is_cancelled) {
    for (const bool by_progress : {false, true}) {
        const auto upload = OK(kf::Upload::create(host_context(), small_checkpoint()));
        OK(upload.enqueue("w"));
        kf::UploadOptions options;
        if (by_progress) options.progress = [](uint64_t, uint64_t) { return false; };
        else OK(upload.cancel());
        FAILS(cancelled, "", upload.finish({}, options));
    }
}

TEST(a_shared_pool_is_imported) {
    const auto context = host_context();
    const HostCache src(context, nhd, true);
    const auto pool = OK(kf::allocate_shared(context, OK(src.cache.layout()), kf::Tier::system));
    const auto exported = OK(kf::Export::create(pool, kf::Access::writable));
    const auto imported = OK(kf::import_cache(context, exported.bytes(), exported.fds()));
    RUN(context.copy(src.cache.blocks({1}), imported.blocks({2})));
    CHECK(*static_cast<uint16_t *>(OK(pool.locate(2, 0, 0))) == 1 + block_elements);
    const auto read_only = OK(kf::Export::create(pool, kf::Access::read_only));
    CHECK(OK(OK(kf::import_cache(context, read_only.bytes(), read_only.fds())).info()).read_only);
}

TEST(agents_copy_and_notify) {
    if (!std::getenv("KVFERRY_NIXL_LIB"))
        return void(std::puts("skipped: agents_copy_and_notify needs KVFERRY_NIXL_LIB"));
    const auto context = host_context();
    const HostCache src(context, nhd, true), dst(context, nhd, false);
    const auto owner = OK(kf::Agent::create("lo")), peer = OK(kf::Agent::create("lo", {20s}));
    const auto exported = OK(kf::Export::create(dst.cache, kf::Access::writable, owner));
    const auto remote = OK(kf::import_cache(context, exported.bytes(), {}, peer));
    FAILS(timeout, "", owner.receive(0s));
    const auto transfer = OK(context.copy(src.cache.blocks({1}), remote.blocks({2})));
    const std::string message("do\0ne", 5);
    OK(kf::notify(remote, message, transfer));
    const auto received = OK(owner.receive(30s));
    CHECK(received.message == message && received.arrived && dst.block(2) == src.block(1));
    OK(transfer.wait());
}
