// Lists of files, variants, parts of tensors, scales and streams.

#include <fstream>
#include <set>

#include "check.hpp"

using Floats = std::vector<float>;
using Shape = std::vector<uint64_t>;
namespace fs = std::filesystem;

namespace {

struct Stored {
    std::string name, dtype, shape, bytes;
};

Stored f32(const std::string &name, const std::string &shape, const Floats &values) {
    return {name, "F32", shape, {reinterpret_cast<const char *>(values.data()), sizeof(float) * values.size()}};
}

fs::path save(const std::string &name, const std::vector<Stored> &tensors) {
    std::string header, payload;
    for (const Stored &tensor : tensors) {
        header += header.empty() ? "{\"" : ",\"";
        header += tensor.name + R"(":{"dtype":")" + tensor.dtype + R"(","shape":)" + tensor.shape;
        header += R"(,"data_offsets":[)" + std::to_string(payload.size()) + ",";
        payload += tensor.bytes;
        header += std::to_string(payload.size()) + "]}";
    }
    header += "}";
    const uint64_t length = header.size();
    const auto path = scratch() / name;
    fs::create_directories(path.parent_path());
    std::ofstream(path, std::ios::binary).write(reinterpret_cast<const char *>(&length), sizeof length)
        << header << payload;
    return path;
}

Floats values_of(const kf::Tensors &tensors, size_t index = 0) {
    const auto info = OK(tensors.tensor(index));
    CHECK(info.dtype == kf::Dtype::f32 && info.tier != kf::Tier::device);
    const auto *first = static_cast<const float *>(info.pointer);
    return {first, first + info.bytes / sizeof(float)};
}

kf::Upload upload_of(const fs::path &path, const kf::Context &context = host_context()) {
    return OK(kf::Upload::create(context, OK(kf::Checkpoint::open(path))));
}

constexpr size_t row_count = 32, row_length = 1 << 14;
constexpr uint64_t small_window = 8 * row_length * sizeof(float);

/// Tensor number n is called "n", and all its values are n.
kf::TensorStream stream_rows(const kf::Context &context, const kf::TensorStreamOptions &options) {
    std::vector<Stored> rows;
    for (size_t n = 0; n < row_count; n++)
        rows.push_back(f32(std::to_string(n), "[" + std::to_string(row_length) + "]", Floats(row_length, float(n))));
    const auto upload = upload_of(save("rows.safetensors", rows), context);
    OK(upload.enqueue_all());
    return OK(upload.stream(options));
}

}  // namespace

TEST(a_list_of_files_opens_in_its_order) {
    const auto a = save("list/a.safetensors", {f32("a", "[1]", {1})});
    const auto b = save("list/b.safetensors", {f32("b", "[1]", {2})});
    CHECK(OK(OK(kf::Checkpoint::open_files({b, a.c_str()})).tensor(0)).name == "b");
    const auto both = OK(kf::Checkpoint::open_files(std::vector<std::string>{a, b}));
    CHECK(both.size() == 2 && OK(both.tensor(0)).name == "a" && both.warnings().empty());
    FAILS(invalid_argument, "", kf::Checkpoint::open_files({}));
    FAILS(invalid_argument, "paths[1]", kf::Checkpoint::open_files({a, b.string() + '\0'}));
}

TEST(a_variant_is_chosen_and_a_stale_index_is_reported) {
    save("variants/model.fp16.safetensors", {f32("variant", "[1]", {1})});
    const auto folder = save("variants/model.safetensors", {f32("plain", "[1]", {1})}).parent_path();
    CHECK(OK(OK(kf::Checkpoint::open(folder, {"fp16"})).tensor(0)).name == "variant");
    FAILS(not_found, "ema", kf::Checkpoint::open(folder, {"ema"}));

    std::ofstream(folder / "model.safetensors.index.json") << R"({"weight_map":{"plain":"gone.safetensors"}})";
    const auto plain = OK(kf::Checkpoint::open(folder, {}));
    CHECK(OK(plain.tensor(0)).name == "plain" && plain.warnings().size() == 1);
    CHECK(plain.warnings()[0].find("model.safetensors.index.json") != std::string::npos);
}

TEST(an_entry_is_viewed_stepped_through_and_sharded) {
    Floats counting(16);
    std::iota(counting.begin(), counting.end(), 0.f);
    const auto upload = upload_of(save("parts.safetensors", {f32("w", "[16]", counting), f32("one", "[1]", {7})}));
    kf::EntryOptions part;
    part.view = {4, 4};
    part.ranges = {{1, 3}};
    part.steps = {2};
    part.shard = kf::Shard{0, 0, 0};
    FAILS(invalid_argument, "ranks is 0", upload.enqueue("w", part));
    part.shard = kf::Shard{1, 3, 4};
    OK(upload.enqueue("w", part));

    kf::EntryOptions scalar;
    scalar.view = Shape{};
    OK(upload.enqueue("one", scalar));
    kf::UploadOptions options;
    options.bypass_page_cache = true;
    const auto tensors = OK(upload.finish({}, options));
    CHECK(values_of(tensors) == Floats{7, 15} && OK(tensors.tensor(0)).shape == Shape{2, 1});
    CHECK(values_of(tensors, 1) == Floats{7} && OK(tensors.tensor(1)).shape.empty());
}

TEST(scales_are_applied_or_kept) {
    const Stored ones{"w", "F8_E4M3", "[1,4]", std::string(4, '\x38')};
    const auto path = save("fp8.safetensors", {ones, f32("w_scale", "[1,2]", {2, 8}), f32("norm", "[1]", {1})});
    const auto upload = upload_of(path);
    OK(upload.enqueue_all({kf::Dtype::f16, /*floats_only*/ false, /*keep_scales*/ true}));
    kf::EntryOptions widened{"implied", {}, {kf::Dtype::f32}};
    widened.scale = "absent";
    FAILS(not_found, "absent", upload.enqueue("w", widened));
    widened.scale = "w_scale";
    OK(upload.enqueue("w", widened));
    widened.result_name = "given";
    widened.scale_block = {1, 3};
    OK(upload.enqueue("w", widened));

    const auto tensors = OK(upload.finish());
    CHECK(OK(tensors.tensor(0)).dtype == kf::Dtype::f8_e4m3 && OK(tensors.tensor(2)).dtype == kf::Dtype::f16);
    CHECK(values_of(tensors, 1) == Floats{2, 8});
    CHECK(values_of(tensors, 3) == Floats{2, 2, 8, 8} && values_of(tensors, 4) == Floats{2, 2, 2, 8});
}

TEST(a_stream_uses_its_window_again_but_not_what_is_kept) {
    auto stream = stream_rows(host_context(), {kf::Tier::system, small_window});
    const auto kept = OK(stream.next());
    std::set<void *> addresses;
    size_t count = 1;
    while (const auto tensors = OK(stream.next({}, 60s))) {
        CHECK(tensors.size() == 1 && values_of(tensors) == Floats(row_length, float(count++)));
        addresses.insert(OK(tensors.tensor(0)).pointer);
    }
    CHECK(count == row_count && addresses.size() < row_count - 1 && !OK(stream.next()));
    stream.reset();
    CHECK(values_of(kept) == Floats(row_length, 0));
    FAILS(invalid_argument, "tensor_stream", stream.next());
}

TEST(a_stream_keeps_the_order_of_its_entries_if_asked) {
    const auto path = save("order.safetensors", {f32("a", "[1]", {1}), f32("b", "[1]", {2})});
    for (const bool keep_order : {false, true}) {
        const auto upload = upload_of(path);
        OK(upload.enqueue("b"));
        OK(upload.enqueue("a"));
        const auto stream = OK(upload.stream({kf::Tier::any, 0, keep_order, /*release*/ true, /*bypass*/ true}));
        CHECK(OK(OK(stream.next()).tensor(0)).name == (keep_order ? "b" : "a"));
        FAILS(invalid_argument, "", upload.finish());
    }
}

TEST(a_stream_goes_on_after_a_timeout) {
    const auto path = save("large.safetensors", {{"large", "U8", "[16777216]", std::string(1 << 24, 'x')}});
    // The read takes milliseconds, but this thread may be kept waiting as long.
    std::optional<kf::Error> error;
    for (int tries = 0; !error && tries < 100; tries++) {
        const auto upload = upload_of(path);
        OK(upload.enqueue("large"));
        const auto stream = OK(upload.stream());
        error = error_of([&] { return stream.next({}, 0s); });
        if (error) CHECK(OK(OK(stream.next()).tensor(0)).name == "large");
    }
    CHECK(error && error->status() == kf::Status::timeout);
}

TEST(a_stream_fills_the_gpu_and_its_tensors_are_copied_back) {
    if (!have_gpu()) return;
    const auto context = OK(kf::Context::create(0));
    const auto stream = stream_rows(context, {kf::Tier::any, small_window});
    FAILS(invalid_argument, "stream", stream.next({kf::legacy_stream, nullptr}));
    size_t count = 0;
    while (const auto tensors = OK(stream.next({kf::legacy_stream, kf::per_thread_stream}))) {
        CHECK(OK(tensors.tensor(0)).tier == kf::Tier::device);
        FAILS(invalid_argument, "stream", tensors.copy(context, 0, kf::Tier::system, kf::Order::after(nullptr)));
        const auto copy = OK(tensors.copy(context, 0, kf::Tier::system, kf::Order::after(kf::legacy_stream)));
        CHECK(values_of(copy) == Floats(row_length, float(count++)));
    }
    CHECK(count == row_count);
    CHECK(OK(OK(stream_rows(context, {kf::Tier::pinned}).next()).tensor(0)).tier == kf::Tier::pinned);
}
