/* A store, through every kvf_store_*, kvf_binding_* and kvf_hold_* call. */
#define _POSIX_C_SOURCE 200809L
#include <dirent.h>
#include <unistd.h>

#include "check.h"

enum { BLOCKS = 4, LAYERS = 2, WORDS = 2 * 4 * 2 * 64, MIB = 1 << 20 };
static const char AXES[] = "block layer kv token head dim";
static const kvf_geometry SHAPE = {BLOCKS, LAYERS, 2, 4, 2, 64};
static uint32_t numbered[BLOCKS][LAYERS][WORDS], restored[BLOCKS][LAYERS][WORDS];

/* Four keys, of which the third is never put. */
static const uint8_t KEYS[] = "a" "bb" "absent" "c\0c";
static const uint32_t LENGTHS[] = {1, 2, 6, 3};
static const uint8_t *const LAST_KEY = KEYS + 9;
static const int64_t ALL[] = {0, 1, 2, 3};

static kvf_context *context;
static kvf_cache *source, *destination;
static char folder[] = "store-XXXXXX";

static kvf_store *open_store(uint64_t memory_bytes, uint64_t disk_bytes) {
    kvf_store *store;
    OK(kvf_store_open(context, folder, memory_bytes, disk_bytes, NULL, &store, &error));
    return store;
}

static kvf_binding *bind_cache(const kvf_store *store, const kvf_cache *cache, uint32_t flags) {
    kvf_member member = {.size = sizeof member, .cache = cache};
    kvf_bind_options options = {.size = sizeof options, .flags = flags};
    kvf_binding *binding;
    OK(kvf_store_bind(store, "model@1", &member, 1, &options, &binding, &error));
    return binding;
}

static size_t matched(const kvf_binding *binding) {
    size_t count;
    OK(kvf_binding_match(binding, KEYS, LENGTHS, 4, &count, &error));
    return count;
}

static uint64_t figure(const kvf_store *store, const char *name) {
    kvf_sample samples[64];
    size_t count, again;
    OK(kvf_store_stats(store, NULL, 0, &count, &error));
    OK(kvf_store_stats(store, samples, 64, &again, &error));
    CHECK(count == again && count <= 64);
    for (size_t at = 0; at < count; at++)
        if (!strcmp(samples[at].name, name)) return samples[at].value;
    fail(__FILE__, __LINE__, name, "is no figure");
    return 0;
}

static void move(kvf_cache *from, kvf_cache *to, const kvf_range *layers) {
    kvf_side src = side_of(from, ALL, BLOCKS);
    src.layers = layers;
    finish(start(context, src, side_of(to, ALL, BLOCKS)));
}

static void bad_arguments_are_named(void) {
    kvf_store_options options = {.size = sizeof options, .flags = 4};
    kvf_store *store;
    kvf_binding *binding;
    REFUSED(kvf_store_open(context, folder, 16 * MIB, 0, &options, &store, &error), "options.flags");
    FAILS(kvf_store_open(context, folder, KVF_KEEP_BUDGET, KVF_KEEP_BUDGET, NULL, &store, &error),
          KVF_ERROR_NOT_FOUND, folder);
    store = open_store(16 * MIB, 0);

    kvf_member member = {.size = sizeof member};
    REFUSED(kvf_store_bind(store, "model@1", &member, 1, NULL, &binding, &error), "members[0]: set exactly one");
    member.cache = source, member.first_head = 2;
    REFUSED(kvf_store_bind(store, "model@1", &member, 1, NULL, &binding, &error), "total_heads");
    member.total_heads = 3;
    REFUSED(kvf_store_bind(store, "model@1", &member, 1, NULL, &binding, &error), "head");
    REFUSED(kvf_store_bind(store, NULL, &member, 1, NULL, &binding, &error), "identity is NULL");
    REFUSED(kvf_store_clear(store, "model@1", &error), "hexadecimal");

    const uint32_t lengths[] = {1, 0};
    binding = bind_cache(store, source, 0);
    REFUSED(kvf_binding_remove(binding, KEYS, lengths, 2, &error), "keys[1] has 0 bytes");
    REFUSED(kvf_binding_remove(binding, KEYS, NULL, 2, &error), "lengths is NULL");
    REFUSED(kvf_binding_remove(binding, NULL, LENGTHS, 2, &error), "keys is NULL");
    REFUSED(kvf_binding_remove(binding, KEYS, LENGTHS, KVF_MAX_KEYS + 1, &error), "limit");
    REFUSED(kvf_binding_put(binding, KEYS, LENGTHS, 1, NULL, 0, KVF_ORDER_NONE, NULL, NULL, NULL, &error), "blocks");
    REFUSED(kvf_binding_put(binding, KEYS, LENGTHS, 1, ALL, KVF_COPY_CAST, KVF_ORDER_NONE, NULL, NULL, NULL, &error),
            "flags");
    void *stream = KVF_STREAM_LEGACY;
    FAILS(kvf_binding_prefetch(binding, KEYS, LENGTHS, 1, KVF_ORDER_AFTER_STREAM, stream, NULL, NULL, &error),
          KVF_ERROR_UNSUPPORTED, "KVF_ORDER_NONE");
    OK(kvf_binding_remove(binding, NULL, NULL, 0, &error));
    CHECK(matched(binding) == 0);
    kvf_binding_free(binding);
    kvf_store_free(store);
}

/* Each layer is a rank. The first two keys get blocks 3 and 1, and the last gets block 2. */
static void two_ranks_put(uint32_t tier) {
    const int64_t blocks[] = {3, 1, 2};
    kvf_geometry shape = SHAPE;
    kvf_store *store = open_store(KVF_KEEP_BUDGET, 32 * MIB);
    CHECK(figure(store, "memory_budget_bytes") == 16 * MIB && !kvf_store_warning(store, 0));
    shape.layers = 1;
    for (uint64_t layer = 0; layer < LAYERS; layer++) {
        const kvf_range layers = {layer, 1};
        kvf_cache *rank = new_cache(context, "hnd", shape, tier, NULL, 0);
        kvf_member member = {.size = sizeof member, .cache = rank, .first_layer = layer, .total_layers = LAYERS};
        kvf_binding *binding;
        kvf_transfer *transfer;
        move(source, rank, &layers);
        OK(kvf_store_bind(store, "model@1", &member, 1, NULL, &binding, &error));
        kvf_cache_free(rank);
        CHECK(matched(binding) == 0);
        OK(kvf_binding_put(binding, KEYS, LENGTHS, 2, blocks, 0, KVF_ORDER_NONE, NULL, NULL, NULL, &error));
        OK(kvf_binding_put(binding, LAST_KEY, LENGTHS + 3, 1, blocks + 2, 0, KVF_ORDER_NONE, NULL, NULL, &transfer,
                           &error));
        kvf_binding_free(binding);
        finish(transfer);
    }
    OK(kvf_store_flush(store, &error));
    CHECK(figure(store, "keys") == 3 && figure(store, "unwritten_bytes") == 0);
    kvf_store_free(store);
}

static void a_scheduler_holds_and_prefetches(const kvf_store *store) {
    kvf_layout *layout;
    kvf_binding *binding;
    kvf_hold *hold;
    uint8_t flags[4];
    size_t count;
    OK(kvf_cache_layout(source, &layout, &error));
    kvf_member member = {.size = sizeof member, .layout = layout};
    OK(kvf_store_bind(store, "model@1", &member, 1, NULL, &binding, &error));
    kvf_layout_free(layout);
    OK(kvf_binding_contains(binding, KEYS, LENGTHS, 4, flags, &error));
    CHECK(matched(binding) == 2 && !memcmp(flags, "\1\1\0\1", 4));

    OK(kvf_binding_hold(binding, KEYS, LENGTHS, 4, KVF_HOLD_IN_MEMORY, &hold, &error));
    OK(kvf_binding_prefetch(binding, KEYS, LENGTHS, 1, KVF_ORDER_NONE, NULL, NULL, NULL, &error));
    kvf_binding_free(binding);
    OK(kvf_hold_count(hold, &count, &error));
    OK(kvf_hold_list(hold, flags, 4, &error));
    CHECK(count == 2 && !memcmp(flags, "\1\1\0\0", 4));
    OK(kvf_hold_count_in_memory(hold, &count, &error));
    CHECK(count == 1);
    REFUSED(kvf_hold_list(hold, flags, 3, &error), "4 keys");
    kvf_hold_free(hold);

    binding = bind_cache(store, source, KVF_BIND_NO_PREFIX);
    OK(kvf_binding_hold(binding, KEYS, LENGTHS, 4, 0, &hold, &error));
    OK(kvf_hold_list(hold, flags, 4, &error));
    CHECK(!memcmp(flags, "\1\1\0\1", 4));
    kvf_hold_free(hold);
    kvf_binding_free(binding);
}

static void one_rank_gets_by_layer(const kvf_store *store, uint32_t tier) {
    kvf_cache *engine = new_cache(context, "nhd", SHAPE, tier, NULL, 0);
    kvf_binding *binding = bind_cache(store, engine, 0);
    kvf_status statuses[4];
    kvf_transfer *transfer;
    move(destination, engine, NULL);
    OK(kvf_binding_get(binding, KEYS, LENGTHS, 4, ALL, KVF_COPY_BY_LAYER, KVF_ORDER_NONE, NULL, NULL, &transfer,
                       &error));
    FAILS(kvf_stage_wait(transfer, LAYERS - 1, PATIENCE_NS, &error), KVF_ERROR_NOT_FOUND, "");
    FAILS(kvf_transfer_wait(transfer, PATIENCE_NS, &error), KVF_ERROR_NOT_FOUND, "");
    OK(kvf_transfer_statuses(transfer, 0, statuses, 4, &error));
    CHECK(!statuses[0] && !statuses[1] && statuses[2] == KVF_ERROR_NOT_FOUND && !statuses[3]);
    move(engine, destination, NULL);
    CHECK(!memcmp(restored[0], numbered[3], sizeof restored[0]));
    CHECK(!memcmp(restored[1], numbered[1], sizeof restored[1]));
    CHECK(!restored[2][0][0] && !memcmp(restored[3], numbered[2], sizeof restored[3]));
    kvf_transfer_free(transfer);
    kvf_binding_free(binding);
    kvf_cache_free(engine);
}

static int note_progress(void *checked, uint64_t done_bytes, uint64_t total_bytes) {
    CHECK(done_bytes <= total_bytes);
    *(uint64_t *)checked = done_bytes;
    return 0;
}

static void reports(const kvf_store *store) {
    kvf_binding *binding = bind_cache(store, source, 0);
    kvf_space space;
    size_t count, length;
    OK(kvf_store_spaces(store, &space, 1, &count, &error));
    CHECK(count == 1 && !strcmp(space.id, kvf_binding_space(binding)) && !strcmp(space.identity, "model@1"));
    CHECK(space.keys == 3 && space.block_bytes == sizeof numbered[0]);
    kvf_binding_free(binding);

    char text[8192];
    OK(kvf_store_render(store, text, 8, &length, &error));
    CHECK(length > 8 && !strcmp(text, "# HELP "));
    OK(kvf_store_render(store, text, sizeof text, &length, &error));
    CHECK(length == strlen(text) && strstr(text, "\nkvferry_store_keys 3\n"));

    uint64_t checked = 0;
    kvf_store_verify_options options = {.size = sizeof options, .progress = note_progress};
    kvf_store_verification found = {.size = sizeof found};
    options.progress_user_data = &checked;
    OK(kvf_store_verify(store, &options, &found, &error));
    CHECK(found.parts == 3 * LAYERS && found.bytes == checked && !found.damaged_parts && !found.damaged_records);

    kvf_store *second = open_store(64 * MIB, KVF_KEEP_BUDGET);
    CHECK(strstr(kvf_store_warning(second, 0), "their budgets stand") && !kvf_store_warning(second, 1));
    kvf_store_free(second);
}

static void removals_reach_the_feed(const kvf_store *store) {
    kvf_binding *binding = bind_cache(store, source, 0);
    kvf_feed_info info = {.size = sizeof info};
    kvf_key_event events[4];
    OK(kvf_binding_remove(binding, LAST_KEY, LENGTHS + 3, 1, &error));
    OK(kvf_binding_clear(binding, &error));
    CHECK(matched(binding) == 0);
    OK(kvf_binding_put(binding, KEYS, LENGTHS, 1, ALL, 0, KVF_ORDER_NONE, NULL, NULL, NULL, &error));
    OK(kvf_binding_feed(binding, 0, events, 1, &info, &error));
    CHECK(info.count == 1 && !info.has_dropped && events[0].kind == KVF_KEY_EVICTED);
    CHECK(events[0].length == 3 && !memcmp(events[0].key, LAST_KEY, 3));
    OK(kvf_binding_feed(binding, info.cursor, events, 4, &info, &error));
    CHECK(info.count == 2 && events[0].kind == KVF_KEY_CLEARED && events[1].kind == KVF_KEY_STORED);
    OK(kvf_store_clear(store, kvf_binding_space(binding), &error));
    CHECK(matched(binding) == 0);
    kvf_binding_free(binding);
}

static int remove_folder(void) {
    DIR *listing = opendir(folder);
    CHECK(listing);
    for (struct dirent *entry; (entry = readdir(listing));) unlinkat(dirfd(listing), entry->d_name, 0);
    return closedir(listing) || rmdir(folder);
}

int main(int argc, char **argv) {
    int32_t device = device_to_test(argc, argv);
    uint32_t tier = device == KVF_NO_DEVICE ? KVF_TIER_SYSTEM : KVF_TIER_DEVICE;
    for (uint32_t at = 0; at < BLOCKS * LAYERS * WORDS; at++)
        numbered[at / WORDS / LAYERS][at / WORDS % LAYERS][at % WORDS] = 1 + at;
    CHECK(mkdtemp(folder));
    OK(kvf_context_create(device, NULL, &context, &error));
    source = new_cache(context, AXES, SHAPE, 0, numbered, sizeof numbered);
    destination = new_cache(context, AXES, SHAPE, 0, restored, sizeof restored);

    bad_arguments_are_named();
    two_ranks_put(tier);
    kvf_store *store = open_store(KVF_KEEP_BUDGET, KVF_KEEP_BUDGET);
    a_scheduler_holds_and_prefetches(store);
    one_rank_gets_by_layer(store, tier);
    reports(store);
    removals_reach_the_feed(store);

    kvf_store_free(store);
    kvf_cache_free(source);
    kvf_cache_free(destination);
    kvf_context_free(context);
    return remove_folder();
}
