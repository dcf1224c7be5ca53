// Calls on block files and shared pools. No agent is made, so nothing listens or connects.

#include <sys/mman.h>
#include <unistd.h>

#include "program.hpp"

namespace {

const char *draw_path(Input &input) {
    return input.text(folder() + input.one_of({"/a.kvf", "/a.kvf", "/b.kvf", "/a.kvf/\x1b", "/."}));
}

const char *draw_identity(Input &input) {
    return input.rarely(4)
               ? input.text(input.one_of<std::string>({"m", "\xff", std::string(KVF_MAX_IDENTITY_BYTES + 1, 'm')}))
               : nullptr;
}

void create_file(Program &p) {
    Input &input = p.input;
    const kvf_layout *layout = p.layouts.pick(input);
    if (!is_small(layout) || describe(layout).geometry.blocks > 16) return;
    const uint32_t flags = input.flags(KVF_FILE_OVERWRITE | KVF_FILE_BUFFERED);
    const kvf_file_create_options options{
        0, draw_identity(input), input.mostly(input.below(2)), input.mostly(input.below(2)), flags, 0};
    CREATE(p.caches, kvf_file_create, draw_path(input), layout, input.sized(options));
}

void open_file(Program &p) {
    Input &input = p.input;
    const kvf_file_open_options options{0, draw_identity(input), input.flags(KVF_FILE_READ_ONLY | KVF_FILE_BUFFERED),
                                        input.mostly32(0)};
    CREATE(p.caches, kvf_file_open, draw_path(input), input.sized(options));
}

void wrap_descriptor(Program &p) {
    Input &input = p.input;
    const kvf_layout *layout = p.layouts.pick(input);
    if (!is_small(layout)) return;
    const int file = memfd_create("plain", MFD_CLOEXEC);
    const uint64_t offset = input.below(256);
    REQUIRE(ftruncate(file, static_cast<off_t>(offset + describe(layout).buffer_bytes)) == 0, "");
    const int passed = input.rarely(32) ? input.one_of({-1, INT32_MIN, INT32_MAX}) : file;
    CREATE(p.caches, kvf_file_from_descriptor, passed, input.mostly(offset + input.rarely(16)), layout);
    REQUIRE(close(file) == 0, "the caller's descriptor was closed");
}

void use_file(Program &p) {
    Input &input = p.input;
    const kvf_cache *file = p.caches.pick(input);
    const size_t count = input.below(4);
    const std::vector<int64_t> blocks(count, static_cast<int64_t>(input.mostly(input.below(4))));
    switch (input.below(5)) {
    case 0: CALL(kvf_file_describe, file, input.sized(kvf_file_info{})); break;
    case 1:
        CALL(kvf_file_list, file, input.mostly(0), input.array(std::vector<kvf_block_entry>(count)),
             input.count(count, KVF_MAX_EXTENT));
        break;
    case 2: CALL(kvf_file_discard, file, input.array(blocks), input.count(count, KVF_MAX_IDS)); break;
    case 3: CALL(kvf_file_flush, file); break;
    default: CALL(kvf_file_close, file, input.one_of({0, 200'000}));
    }
}

void share(Program &p) {
    Input &input = p.input;
    CREATE(p.exports, kvf_cache_export, p.caches.pick(input), nullptr, input.mostly32(1 + input.below(2)));
    size_t byte_count = 0, fd_count = 0;
    const kvf_export *exported = p.exports.pick(input);
    const auto *bytes = static_cast<const char *>(kvf_export_bytes(exported, &byte_count));
    const int *fds = kvf_export_fds(input.rarely(16) ? p.exports.pick(input) : exported, &fd_count);
    const std::vector<char> sent(bytes, bytes + byte_count - (byte_count && input.rarely(16)));
    const std::vector<int> files =
        input.rarely(32) ? std::vector{input.one_of({-1, INT32_MAX})} : std::vector(fds, fds + fd_count);
    CREATE(p.caches, kvf_cache_import, p.contexts.pick(input), nullptr, input.array(sent),
           input.count(sent.size(), 1 << 30), input.array(files), files.size());
    REQUIRE(!CALL(kvf_cache_notify, p.caches.pick(input), p.transfers.pick(input), input.text("m"),
                  input.count(1, KVF_MAX_MESSAGE_BYTES)),
            "");
}

}  // namespace

const std::vector<Step> feature_steps = {create_file, open_file, wrap_descriptor, use_file, share};
