/*
 * kvferry moves an LLM's KV cache and weights between GPU memory, host memory, files and
 * processes. These rules hold for every function, unless its comment says otherwise.
 *
 * Errors     A fallible call returns KVF_OK (0) or a KVF_ERROR_* status. If it fails and its last
 *            argument is not NULL, it also stores an error there, which the caller frees with
 *            kvf_error_free. Other outputs are written only on success. A refused call writes
 *            no data.
 * Ownership  Each handle that a call stores through a pointer is the caller's, to be freed once
 *            with its kvf_*_free, which accepts NULL. Handles may be freed in any order, once no
 *            call is using them: a cache keeps its buffers alive, and a transfer its caches.
 * Arguments  Host arrays, strings and structs are copied before the call returns. An array may be
 *            NULL if its count is 0. Strings are UTF-8, but a path need not be.
 * Structs    A struct whose first field is `size` can grow. Zero it, set `size` to its sizeof,
 *            and fill in what you need: zero means the default, and `reserved` stays zero. NULL
 *            options are all defaults. An older library refuses a field that it does not know if
 *            that is set, and leaves it alone in an output. Every other struct is fixed for good.
 * Transfers  Each call that starts one ends with the same five arguments: a KVF_ORDER_*, its
 *            stream, the options, the transfer and the error. If `transfer` is NULL, the call
 *            waits for the end and returns its status.
 * Threads    Every handle may be used from any thread, and from several at once. Callbacks run
 *            on any thread. They may call the library, but must not wait for a transfer.
 * Streams    A stream is a CUstream or cudaStream_t of the GPU's primary context. NULL is refused:
 *            pass KVF_STREAM_LEGACY or KVF_STREAM_PER_THREAD for a default stream.
 * Releases   A program built with this header runs with every later library. Those may add
 *            functions, fields and constants, so expect statuses, tiers, routes, dtypes and block
 *            states that are not named here.
 */

#ifndef KVFERRY_H
#define KVFERRY_H

/* Generated from src/ffi by `make header`. */

#include <stddef.h>
#include <stdint.h>

#define KVF_DTYPE_F16 1

#define KVF_DTYPE_BF16 2

#define KVF_DTYPE_F32 3

#define KVF_DTYPE_F64 4

// The finite-only form, PyTorch's float8_e4m3fn.
#define KVF_DTYPE_F8_E4M3 5

#define KVF_DTYPE_F8_E5M2 6

#define KVF_DTYPE_U8 7

#define KVF_DTYPE_I8 8

#define KVF_DTYPE_U16 9

#define KVF_DTYPE_I16 10

#define KVF_DTYPE_U32 11

#define KVF_DTYPE_I32 12

#define KVF_DTYPE_U64 13

#define KVF_DTYPE_I64 14

// This and the dtypes after it occur only in checkpoints.
#define KVF_DTYPE_BOOL 64

#define KVF_DTYPE_C64 65

#define KVF_DTYPE_F8_E8M0 66

#define KVF_DTYPE_F8_E4M3FNUZ 67

#define KVF_DTYPE_F8_E5M2FNUZ 68

#define KVF_DTYPE_F6_E2M3 69

#define KVF_DTYPE_F6_E3M2 70

#define KVF_DTYPE_F4 71

// The six axes, to which no release will add.
#define KVF_AXIS_BLOCK 1

#define KVF_AXIS_LAYER 2

#define KVF_AXIS_KV 3

#define KVF_AXIS_TOKEN 4

#define KVF_AXIS_HEAD 5

#define KVF_AXIS_DIM 6

// Ordinary, pageable host memory.
#define KVF_TIER_SYSTEM 1

// Page-locked host memory, which every GPU can address.
#define KVF_TIER_PINNED 2

#define KVF_TIER_DEVICE 3

// Only a cache has this tier.
#define KVF_TIER_FILE 4

// Another process's memory, reached through NIXL. Only a cache has this tier.
#define KVF_TIER_REMOTE 5

// On the context's streams and threads, starting at once. The stream must be NULL.
#define KVF_ORDER_NONE 1

// On the context's streams and threads, after the work now queued on the stream.
#define KVF_ORDER_AFTER_STREAM 2

// On the stream, like any kernel. A route that needs host threads holds the call until they are done.
#define KVF_ORDER_ON_STREAM 3

// Host threads copy between host memories.
#define KVF_ROUTE_CPU 1

// The driver copies each contiguous run, on a copy engine.
#define KVF_ROUTE_PLAIN 2

// A kernel reads the source and writes the destination.
#define KVF_ROUTE_KERNEL 3

// A kernel permutes through a ring in GPU memory, which a copy engine carries.
#define KVF_ROUTE_RING 4

// Host threads pass pageable memory through pinned staging.
#define KVF_ROUTE_STAGED 5

#define KVF_ROUTE_FILE 6

#define KVF_ROUTE_REMOTE 7

// Payload of the copies, fills, verifies and checksums that ended whole.
#define KVF_COUNTER_BYTES 1

// Transfers that have ended. One that took several routes counts for each.
#define KVF_COUNTER_TRANSFERS 2

// Those of them that failed or were cancelled.
#define KVF_COUNTER_FAILURES 3

// Time from each submit until its end was seen.
#define KVF_COUNTER_NANOSECONDS 4

// The most host staging that was ever allocated at once. It has no route.
#define KVF_COUNTER_STAGING_PEAK_BYTES 5

// Batches that fell back from the driver's batch call to single copies.
#define KVF_COUNTER_BATCH_FALLBACKS 6

// Times that direct I/O was refused.
#define KVF_COUNTER_BUFFERED_IO_FALLBACKS 7

// Times that io_uring was refused.
#define KVF_COUNTER_THREAD_IO_FALLBACKS 8

#define KVF_COUNTER_DIRECT_IO_BYTES 9

#define KVF_COUNTER_BUFFERED_IO_BYTES 10

// Rises when a reading finds that graph replays have skipped ids out of range since the last.
#define KVF_COUNTER_REPLAY_ID_ERRORS 11

// A transfer failed.
#define KVF_LOG_ERROR 1

// A slower way was taken.
#define KVF_LOG_WARNING 2

// A transfer was submitted, or has ended.
#define KVF_LOG_DEBUG 3

// As a device: a context for host memory and files, which needs no driver.
#define KVF_NO_DEVICE (-1)

// As a timeout: none.
#define KVF_FOREVER 18446744073709551615ull

// The legacy default stream.
#define KVF_STREAM_LEGACY ((void*)1)

// The calling thread's default stream.
#define KVF_STREAM_PER_THREAD ((void*)2)

// The largest extent of an axis, and the most tokens in one copy.
#define KVF_MAX_EXTENT 2147483647

// The most buffers in one cache.
#define KVF_MAX_BUFFERS 67108864

// The most bytes in one buffer, layout or copy (256 TiB).
#define KVF_MAX_BYTES 281474976710656

// The most ids on one side of a copy.
#define KVF_MAX_IDS 67108864

// The most copies in one transfer.
#define KVF_MAX_COPIES 65536

// The most scales in one cast.
#define KVF_MAX_SCALES 4096

// The most loop nests in one copy. Only split axes that the two sides cut differently need more than a few.
#define KVF_MAX_NESTS 65536

// The most worker threads of one kind in a context.
#define KVF_MAX_THREADS 1024

// The most strides in a layout: each axis may appear twice.
#define KVF_MAX_STRIDES 12

// Make a pool in system or pinned memory that can be exported with no agent. Only for
// kvf_cache_allocate, and with no alignment or NUMA node.
#define KVF_ALLOCATE_SHARED 1

// Refuse to write the memory.
#define KVF_BORROW_READ_ONLY 1

// Pin ordinary host memory for as long as it is borrowed. Only for kvf_buffer_borrow.
#define KVF_BORROW_REGISTER 2

// Each id is one token's slot, `block * tokens_per_block + token`, instead of a block.
#define KVF_IDS_SLOTS 1

// The ids are in device or pinned memory. They are read in stream order, and must stay valid until
// the transfer ends. -1 is skipped; an id out of range is skipped and fails its position. Repeats
// are not detected.
#define KVF_IDS_ON_DEVICE 2

// Convert between the two dtypes.
#define KVF_COPY_CAST 1

// Hold each stage until kvf_stage_ready lets it go.
#define KVF_TRANSFER_HELD 1

// Return KVF_ERROR_BUSY where the submit would have to wait for the GPU or for host threads.
#define KVF_TRANSFER_NONBLOCKING 2

// `value` is the byte.
#define KVF_PATTERN_CONSTANT 1

// `(block + layer + offset) % 256`, where offset counts the payload bytes of one (block, layer, kv)
// region in address order. `value` is 0.
#define KVF_PATTERN_SEQUENCE 2

// Bytes that depend on their logical coordinates alone. `value` is the seed.
#define KVF_PATTERN_RANDOM 3

// The copy goes whichever way its pointers say.
#define KVF_KIND_INFERRED 0

// Host memory is system or pinned memory.
#define KVF_KIND_HOST_TO_DEVICE 1

#define KVF_KIND_DEVICE_TO_HOST 2

#define KVF_KIND_DEVICE_TO_DEVICE 3

// The kernel for many short pairs, and otherwise the driver.
#define KVF_BATCH_MODE_AUTO 0

// The driver's batch call, or single copies where it is missing or fails.
#define KVF_BATCH_MODE_BATCH_OR_SINGLE 1

// One driver copy for each pair.
#define KVF_BATCH_MODE_SINGLE 2

// The driver's batch call, or an error.
#define KVF_BATCH_MODE_BATCH_ONLY 3

// This library's kernel. Every pair must be in device or pinned memory.
#define KVF_BATCH_MODE_KERNEL 4

// The arrays are tables in device or pinned memory. The kernel reads them in stream order, so they
// must stay valid until the transfer ends, and their entries are not checked.
#define KVF_BATCH_ON_DEVICE 1

// One pointer for each (block, layer, kv), to `token head dim`.
#define KVF_FORM_NHD_STACK 1

// One pointer for each (block, layer, kv), to `head token dim`.
#define KVF_FORM_HND_STACK 2

// One pointer a block, to `head layer kv token dim`.
#define KVF_FORM_UNIVERSAL 3

// One pointer a block, to `layer kv token head dim`.
#define KVF_FORM_NHD_OPERATIONAL 4

// One pointer a block, to `layer kv head token dim`.
#define KVF_FORM_HND_OPERATIONAL 5

// kvf_file_create replaces a file that exists. That one stays whole until the new one is ready.
#define KVF_FILE_OVERWRITE 1

// kvf_file_open only reads. Any number of handles may, beside the one that writes.
#define KVF_FILE_READ_ONLY 2

// Go through the page cache, not around it.
#define KVF_FILE_BUFFERED 4

// The longest identity, without its NUL.
#define KVF_MAX_IDENTITY_BYTES 2048

// Never written, or discarded.
#define KVF_BLOCK_EMPTY 1

// Every part was written. Only a read proves the payload.
#define KVF_BLOCK_COMPLETE 2

// Some parts of its latest write are missing.
#define KVF_BLOCK_INCOMPLETE 3

// Its records are damaged.
#define KVF_BLOCK_DAMAGED 4

// The largest header of a safetensors file, and the largest index.
#define KVF_MAX_HEADER_BYTES 268435456

// The deepest nesting in a header or an index.
#define KVF_MAX_NESTING 32

// The most tensors in a checkpoint, and the most entries in an upload.
#define KVF_MAX_TENSORS 2097152

// The most dimensions of a tensor.
#define KVF_MAX_RANK 64

// The most files in a checkpoint.
#define KVF_MAX_SHARDS 65536

// Give a DLManagedTensor, for consumers older than DLPack 1.0.
#define KVF_DLPACK_LEGACY 1

// Convert F16, BF16 and F32 to `dtype`, and load every other tensor as stored instead of refusing it.
#define KVF_ENTRY_FLOATS_ONLY 1

// Drop the files from the page cache as they are read.
#define KVF_UPLOAD_RELEASE_PAGE_CACHE 1

// The holder of the descriptor may use the cache as a source.
#define KVF_ACCESS_READ_ONLY 1

// The holder may also use it as a destination.
#define KVF_ACCESS_WRITABLE 2

// The most bytes in a notification.
#define KVF_MAX_MESSAGE_BYTES 1024

// A NIXL endpoint that serves this process's exports and reaches other agents'.
typedef struct kvf_agent kvf_agent;

// Bytes in system, pinned or device memory, owned or borrowed. Host buffers serve every context.
typedef struct kvf_buffer kvf_buffer;

// A layout bound to memory, checked once so that no index in range can leave it.
typedef struct kvf_cache kvf_cache;

// A validated index of safetensors files. It holds no payload and no open file.
typedef struct kvf_checkpoint kvf_checkpoint;

// One GPU or none, with its streams, threads, staging and counters.
typedef struct kvf_context kvf_context;

// A failure: its status, and a message that names the argument, its value and the remedy.
typedef struct kvf_error kvf_error;

// A point in one process's stream that another process's stream can wait for. The process that made
// it must keep it for as long as others use it.
typedef struct kvf_event kvf_event;

// A cache's descriptor: bytes, and on one machine file descriptors too. It may be freed once they
// are sent.
typedef struct kvf_export kvf_export;

// A dtype and a list of axes with extents and strides. It holds no memory.
typedef struct kvf_layout kvf_layout;

// The results of an upload, numbered in the order that they were enqueued.
typedef struct kvf_tensors kvf_tensors;

// Copies that were submitted together. One that was captured into a graph can only be freed.
typedef struct kvf_transfer kvf_transfer;

// A batch of tensors to load from one checkpoint. Nothing is read or written before kvf_upload_finish.
typedef struct kvf_upload kvf_upload;

// The result of a fallible call. Later releases may add values.
typedef int32_t kvf_status;

typedef struct kvf_driver_info {
    size_t size;
    // The newest CUDA that the driver supports, as 1000 * major + 10 * minor.
    uint32_t version;
    // How many GPUs it shows.
    uint32_t devices;
    // 1 if it has cuMemcpyBatchAsync, and otherwise 0.
    uint32_t batch_copy;
    uint32_t reserved;
} kvf_driver_info;

typedef struct kvf_device_info {
    size_t size;
    char name[256];
    uint64_t memory_bytes;
    uint32_t multiprocessors;
    // 10 * major + minor.
    uint32_t compute_capability;
} kvf_device_info;

// Takes a KVF_LOG_* level and one line, which lives until it returns.
typedef void (*kvf_log_callback)(void *user_data, uint32_t level, const char *line);

// Runs once, after the last use of what the caller lent, and never inside a CUDA host function.
typedef void (*kvf_release_callback)(void *user_data);

typedef struct kvf_context_options {
    size_t size;
    // The most host staging, at least 1 MiB. The default is 512 MiB, allocated only as it is needed.
    uint64_t staging_bytes;
    // Host threads for each route. The default is what the affinity mask and cgroup allow, up to 16.
    uint32_t threads;
    // The most thread blocks in any kernel, which caps how much of the GPU a transfer takes.
    uint32_t max_thread_blocks;
    // It may be called until the context is freed and its last transfer has ended.
    kvf_log_callback log;
    void *log_user_data;
    // Runs once with `log_user_data`, after the last line. It does not run if the call fails.
    kvf_release_callback log_release;
    // The least important KVF_LOG_* level to log. The default is KVF_LOG_WARNING.
    uint32_t log_level;
    uint32_t reserved;
} kvf_context_options;

// The extent of every axis. An axis that a cache lacks has extent 1.
typedef struct kvf_geometry {
    uint64_t blocks;
    uint64_t layers;
    // 2 for keys and values, 1 for one of them or for MLA.
    uint64_t kv;
    // Tokens in a block.
    uint64_t tokens;
    uint64_t heads;
    // Elements in a head's row.
    uint64_t dim;
} kvf_geometry;

// One axis of a layout, or one part of a split axis.
typedef struct kvf_stride {
    // A KVF_AXIS_*.
    uint64_t axis;
    uint64_t extent;
    // From one coordinate to the next; 0 for an axis that chooses a buffer.
    uint64_t bytes;
} kvf_stride;

typedef struct kvf_layout_info {
    size_t size;
    struct kvf_geometry geometry;
    // How many buffers a cache of this layout has, and the least size of each.
    uint64_t buffer_count;
    uint64_t buffer_bytes;
    // The payload of one block, without padding.
    uint64_t block_bytes;
    // The axes, outermost first. The first `buffer_axes` of the `stride_count` choose a buffer.
    struct kvf_stride strides[KVF_MAX_STRIDES];
    size_t stride_count;
    uint32_t buffer_axes;
    // A KVF_DTYPE_*.
    uint32_t dtype;
} kvf_layout_info;

typedef struct kvf_allocate_options {
    size_t size;
    // A power of two up to 1 GiB. The default is a page on the host, and 256 bytes on the GPU.
    uint64_t alignment;
    // The NUMA node that host memory must come from, or NULL for the system's choice.
    const uint32_t *numa_node;
    // KVF_ALLOCATE_* flags.
    uint32_t flags;
    uint32_t reserved;
} kvf_allocate_options;

typedef struct kvf_borrow_options {
    size_t size;
    // The KVF_TIER_* that the memory is claimed to be, or 0 to take it for what it is.
    uint32_t tier;
    // KVF_BORROW_* flags.
    uint32_t flags;
    // Register this many bytes a call, for drivers that refuse a huge range. The default is all at once.
    uint64_t register_piece_bytes;
    // It does not run if the call fails.
    kvf_release_callback release;
    void *release_user_data;
} kvf_borrow_options;

typedef struct kvf_buffer_info {
    size_t size;
    // A host address, or a device address for device memory.
    void *pointer;
    uint64_t bytes;
    // A KVF_TIER_*.
    uint32_t tier;
    // The GPU that holds device memory, or KVF_NO_DEVICE.
    int32_t device;
    // 1 if writes are refused, and otherwise 0.
    uint32_t read_only;
    uint32_t reserved;
} kvf_buffer_info;

typedef struct kvf_cache_info {
    size_t size;
    // A KVF_TIER_*.
    uint32_t tier;
    // The GPU that holds device memory, or KVF_NO_DEVICE.
    int32_t device;
    // 1 if writes are refused, and otherwise 0.
    uint32_t read_only;
    uint32_t reserved;
} kvf_cache_info;

// `count` coordinates from `start`.
typedef struct kvf_range {
    uint64_t start;
    uint64_t count;
} kvf_range;

// A cache, ids into it, and the ranges that take part.
typedef struct kvf_side {
    size_t size;
    const struct kvf_cache *cache;
    const void *ids;
    size_t id_count;
    // KVF_DTYPE_I32 or KVF_DTYPE_I64.
    uint32_t id_dtype;
    // KVF_IDS_* flags.
    uint32_t id_flags;
    // Each range is NULL for the whole axis.
    const struct kvf_range *layers;
    const struct kvf_range *kv;
    const struct kvf_range *heads;
    // It counts along the whole sequence of tokens that the ids spell.
    const struct kvf_range *tokens;
    // For a block file, one tag for each id: what a write stores, or what a read expects. Or NULL.
    const uint64_t *tags;
} kvf_side;

// Copies the tokens of `src` to those of `dst`, in order.
typedef struct kvf_copy {
    size_t size;
    const struct kvf_side *src;
    const struct kvf_side *dst;
    // For a cast with FP8 on one side: one scale, or one for each (layer, kv) of that whole cache.
    // The real value is the stored value times its scale. The default is 1.
    const float *scales;
    size_t scale_count;
    // KVF_COPY_* flags.
    uint32_t flags;
    // A stage can be let go or awaited alone. Lower stages go first.
    uint32_t stage;
    // A KVF_ROUTE_* to demand, or 0 to let the planner choose.
    uint32_t route;
    uint32_t reserved;
} kvf_copy;

typedef struct kvf_route_info {
    size_t size;
    // A KVF_ROUTE_*.
    uint32_t route;
    uint32_t reserved;
    // The longest run that is contiguous on both sides.
    uint64_t run_bytes;
    // Why, in words for people.
    char reason[128];
} kvf_route_info;

typedef struct kvf_transfer_options {
    size_t size;
    // On the context's streams, a higher priority overtakes a lower. Above 0 is urgent.
    int32_t priority;
    // KVF_TRANSFER_* flags.
    uint32_t flags;
    // Names the transfer in errors, logs and NVTX ranges.
    const char *label;
} kvf_transfer_options;

// Runs on the calling thread, about every 50 ms. Returning other than 0 makes the call stop soon
// with KVF_ERROR_CANCELLED.
typedef int (*kvf_interrupt_callback)(void *user_data);

// Options of a verify or a checksum.
typedef struct kvf_scan_options {
    size_t size;
    kvf_interrupt_callback interrupt;
    void *interrupt_user_data;
} kvf_scan_options;

// Many copies, each from `src[i]` to `dst[i]`.
typedef struct kvf_batch {
    size_t size;
    const void *const *src;
    void *const *dst;
    // The size of each pair, or NULL where all have `pair_size`.
    const uint64_t *sizes;
    // The size of every pair, or 0 where `sizes` is given.
    uint64_t pair_size;
    // The entries in each array, KVF_MAX_IDS at most.
    size_t count;
    // A KVF_BATCH_MODE_*.
    uint32_t mode;
    // A KVF_KIND_* for all pairs. Host arrays are checked against it. With tables, it holds a kernel
    // that crosses PCIe to a few thread blocks.
    uint32_t kind;
    // KVF_BATCH_ON_DEVICE or 0.
    uint32_t flags;
    uint32_t reserved;
} kvf_batch;

// The two sides of a permute. The tables and the blocks are in device or pinned memory.
typedef struct kvf_permute {
    size_t size;
    const void *const *src;
    void *const *dst;
    // How many blocks there are, and the five dimensions of one.
    struct kvf_geometry geometry;
    // Each is a KVF_FORM_*.
    uint32_t src_form;
    uint32_t dst_form;
    // A KVF_DTYPE_*.
    uint32_t dtype;
    uint32_t reserved;
} kvf_permute;

typedef struct kvf_file_create_options {
    size_t size;
    // What the blocks are good for, such as a model and its revision. NULL is the empty string.
    const char *identity;
    // Layers in a part, which is the least that can be written. The default is all.
    uint64_t part_layers;
    // Heads in a part. The default is all.
    uint64_t part_heads;
    // KVF_FILE_OVERWRITE and KVF_FILE_BUFFERED.
    uint32_t flags;
    uint32_t reserved;
} kvf_file_create_options;

typedef struct kvf_file_open_options {
    size_t size;
    // Refuse a file that was created under another identity. NULL accepts any.
    const char *identity;
    // KVF_FILE_READ_ONLY and KVF_FILE_BUFFERED.
    uint32_t flags;
    uint32_t reserved;
} kvf_file_open_options;

typedef struct kvf_file_info {
    size_t size;
    // It lives as long as the cache's handle.
    const char *identity;
    uint64_t part_layers;
    uint64_t part_heads;
} kvf_file_info;

// What a file's table says of one block.
typedef struct kvf_block_entry {
    // A KVF_BLOCK_*.
    uint32_t state;
    // 1 if the block has a tag, and otherwise 0.
    uint32_t has_tag;
    uint64_t tag;
} kvf_block_entry;

// A string that the library lends. It ends with a NUL, which `length` leaves out, and may hold others.
typedef struct kvf_text {
    const char *data;
    size_t length;
} kvf_text;

// A stored or a loaded tensor. Its pointers live as long as the handle that gave it.
typedef struct kvf_tensor_info {
    size_t size;
    struct kvf_text name;
    // The dtype as safetensors spells it, such as "BF16".
    const char *dtype_name;
    uint32_t dtype;
    uint32_t rank;
    // `rank` extents, outermost first.
    const uint64_t *shape;
    // The size of its elements together.
    uint64_t bytes;
    // A loaded tensor's first element: a host or a device address.
    void *pointer;
    // A loaded tensor's `rank` strides in bytes. NULL for a scalar, and for F4 and F6, which are dense.
    const uint64_t *strides;
    // A loaded tensor's KVF_TIER_*, and KVF_TIER_FILE for a stored one.
    uint32_t tier;
    // The GPU that holds it, or KVF_NO_DEVICE.
    int32_t device;
} kvf_tensor_info;

// One tensor to load, or one slice of it.
typedef struct kvf_upload_entry {
    size_t size;
    // The stored tensor. With a length of 0, a name ends with a NUL.
    const char *name;
    size_t name_length;
    // What the result is called, or NULL for the same.
    const char *result_name;
    size_t result_name_length;
    // Ranges of the leading dimensions. The other dimensions are whole.
    const struct kvf_range *ranges;
    size_t range_count;
    // The KVF_DTYPE_* to cast to, or 0 to load as stored.
    uint32_t dtype;
    // KVF_ENTRY_* flags.
    uint32_t flags;
    // The destination, or NULL to have the library allocate it.
    const struct kvf_buffer *buffer;
    // Bytes from the start of `buffer` to the first element.
    uint64_t offset;
    // The destination's stride in bytes for every dimension, or NULL for dense and row-major.
    const uint64_t *strides;
    size_t stride_count;
} kvf_upload_entry;

// Runs on the thread that called kvf_upload_finish: at the start, about every 50 ms, and after the
// last byte. Returning other than 0 cancels the upload.
typedef int (*kvf_progress_callback)(void *user_data, uint64_t done_bytes, uint64_t total_bytes);

typedef struct kvf_upload_options {
    size_t size;
    // The KVF_TIER_* for entries with no buffer. The default is the context's GPU if it has one, or
    // else system memory.
    uint32_t tier;
    // KVF_UPLOAD_* flags.
    uint32_t flags;
    kvf_progress_callback progress;
    void *progress_user_data;
} kvf_upload_options;

// Options of kvf_agent_create.
typedef struct kvf_agent_options {
    size_t size;
    // How long a peer may leave an import, or one piece of a transfer, unanswered. The default is 30 s.
    uint64_t timeout_ns;
    // The path of NIXL's libnixl_capi.so or of its folder, or NULL. It is tried after KVFERRY_NIXL_LIB, and
    // before the usual places. A process loads NIXL once, so its first agent decides.
    const char *nixl_library;
} kvf_agent_options;

// A message from a process that imported one of an agent's caches.
typedef struct kvf_notification {
    size_t size;
    // 1 if every position of the sender's transfer arrived, and otherwise 0.
    uint32_t arrived;
    uint32_t reserved;
    uint8_t message[KVF_MAX_MESSAGE_BYTES];
    // How many bytes of `message` were sent.
    size_t count;
} kvf_notification;

#define KVF_OK 0

// The request was refused as malformed, before any write.
#define KVF_ERROR_INVALID_ARGUMENT 1

// The request is well formed, but this machine, tier or route cannot serve it.
#define KVF_ERROR_UNSUPPORTED 2

// There is no usable CUDA driver or GPU.
#define KVF_ERROR_NO_GPU 3

#define KVF_ERROR_OUT_OF_MEMORY 4

// The CUDA driver reported an error.
#define KVF_ERROR_CUDA 5

// A wait reached its deadline. The transfer goes on, and its memory is still in use. No transfer
// ends with this status.
#define KVF_ERROR_TIMEOUT 6

#define KVF_ERROR_CANCELLED 7

// The call would have blocked, or something else holds the resource.
#define KVF_ERROR_BUSY 8

// A system call failed.
#define KVF_ERROR_IO 9

// Data is damaged, or is not what was expected.
#define KVF_ERROR_CORRUPT 10

// A file, tensor or block does not exist.
#define KVF_ERROR_NOT_FOUND 11

// Another process or the link to it failed.
#define KVF_ERROR_REMOTE 12

// A bug in this library.
#define KVF_ERROR_INTERNAL 13

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The status that came with the error, or KVF_OK for NULL.
kvf_status kvf_error_status(const struct kvf_error *error);

// The message, which lives as long as the error. It is empty for NULL.
const char *kvf_error_message(const struct kvf_error *error);

void kvf_error_free(struct kvf_error *error);

// The library's version, such as "1.2.3".
const char *kvf_library_version(void);

// Bytes in one element of a KVF_DTYPE_* that a cache can have, or 0 for any other value.
uint64_t kvf_dtype_size(uint32_t dtype);

// Loads the CUDA driver and describes it. KVF_ERROR_NO_GPU says what is missing.
kvf_status kvf_driver_describe(struct kvf_driver_info *info, struct kvf_error **error);

// Describes one GPU, without making a context on it.
kvf_status kvf_device_describe(int32_t device,
                               struct kvf_device_info *info,
                               struct kvf_error **error);

// Makes a context on GPU `device`, or with KVF_NO_DEVICE one that needs no driver.
kvf_status kvf_context_create(int32_t device,
                              const struct kvf_context_options *options,
                              struct kvf_context **context,
                              struct kvf_error **error);

// Waits until no transfer of the context is in flight. This is the way to shut down.
kvf_status kvf_context_drain(const struct kvf_context *context,
                             uint64_t timeout_ns,
                             struct kvf_error **error);

// Reads a KVF_COUNTER_* for one KVF_ROUTE_*, or with route 0 over all.
kvf_status kvf_context_counter(const struct kvf_context *context,
                               uint32_t counter,
                               uint32_t route,
                               uint64_t *value,
                               struct kvf_error **error);

// Never waits for a transfer: those in flight run to their end.
void kvf_context_free(struct kvf_context *context);

// Makes a layout from an axis string, such as "layer / kv block token head dim", or a preset: "nhd",
// "hnd", "operational", "fully_contiguous", "universal" or "layer_separate".
//
// Axes run from outermost to innermost, and those before a "/" choose a buffer. "axis:N" gives the
// extent of one part of a split axis, and "axis@N" a stride in bytes where there is padding.
kvf_status kvf_layout_parse(const char *axes,
                            uint32_t dtype,
                            const struct kvf_geometry *geometry,
                            struct kvf_layout **layout,
                            struct kvf_error **error);

// Makes a layout from its axes, outermost first. The first `buffer_axes` choose among separate
// buffers, in row-major order. An axis that appears twice is split, its first part the more
// significant. One that is left out has extent 1.
kvf_status kvf_layout_create(const struct kvf_stride *strides,
                             size_t count,
                             uint32_t buffer_axes,
                             uint32_t dtype,
                             struct kvf_layout **layout,
                             struct kvf_error **error);

kvf_status kvf_layout_describe(const struct kvf_layout *layout,
                               struct kvf_layout_info *info,
                               struct kvf_error **error);

// Gives the buffer and the byte offset at which a (block, layer, kv) region starts. Inside it, token,
// head and dim step as kvf_layout_info.strides says.
kvf_status kvf_layout_locate(const struct kvf_layout *layout,
                             uint64_t block,
                             uint64_t layer,
                             uint64_t kv,
                             uint64_t *buffer,
                             uint64_t *offset,
                             struct kvf_error **error);

// Writes the axis string with its extents, like snprintf, and returns its whole length.
size_t kvf_layout_format(const struct kvf_layout *layout, char *text, size_t capacity);

void kvf_layout_free(struct kvf_layout *layout);

// Allocates system, pinned or device memory. Host memory comes zeroed.
kvf_status kvf_buffer_allocate(const struct kvf_context *context,
                               uint64_t bytes,
                               uint32_t tier,
                               const struct kvf_allocate_options *options,
                               struct kvf_buffer **buffer,
                               struct kvf_error **error);

// Borrows the caller's memory, after finding out what it really is. It must stay valid until the
// buffer, its caches and their transfers are all gone, which is when the release callback runs.
kvf_status kvf_buffer_borrow(const struct kvf_context *context,
                             void *pointer,
                             uint64_t bytes,
                             const struct kvf_borrow_options *options,
                             struct kvf_buffer **buffer,
                             struct kvf_error **error);

kvf_status kvf_buffer_describe(const struct kvf_buffer *buffer,
                               struct kvf_buffer_info *info,
                               struct kvf_error **error);

void kvf_buffer_free(struct kvf_buffer *buffer);

// Allocates every buffer of a layout, in one allocation. Host memory comes zeroed.
kvf_status kvf_cache_allocate(const struct kvf_context *context,
                              const struct kvf_layout *layout,
                              uint32_t tier,
                              const struct kvf_allocate_options *options,
                              struct kvf_cache **cache,
                              struct kvf_error **error);

// Binds a layout to one buffer for each of its own. `offsets` says where the layout starts in each,
// or is NULL for 0.
kvf_status kvf_cache_bind(const struct kvf_layout *layout,
                          const struct kvf_buffer *const *buffers,
                          const uint64_t *offsets,
                          size_t count,
                          struct kvf_cache **cache,
                          struct kvf_error **error);

// Binds a layout to the caller's own pointers, each to `bytes_each` bytes. The release callback runs
// once for all of them.
kvf_status kvf_cache_borrow(const struct kvf_context *context,
                            const struct kvf_layout *layout,
                            void *const *pointers,
                            size_t count,
                            uint64_t bytes_each,
                            const struct kvf_borrow_options *options,
                            struct kvf_cache **cache,
                            struct kvf_error **error);

kvf_status kvf_cache_describe(const struct kvf_cache *cache,
                              struct kvf_cache_info *info,
                              struct kvf_error **error);

// Gives a new handle to the cache's layout.
kvf_status kvf_cache_layout(const struct kvf_cache *cache,
                            struct kvf_layout **layout,
                            struct kvf_error **error);

// Gives the address at which a (block, layer, kv) region starts.
kvf_status kvf_cache_locate(const struct kvf_cache *cache,
                            uint64_t block,
                            uint64_t layer,
                            uint64_t kv,
                            void **pointer,
                            struct kvf_error **error);

void kvf_cache_free(struct kvf_cache *cache);

// Says which route a copy would take, and why. Nothing is moved.
kvf_status kvf_copy_explain(const struct kvf_context *context,
                            const struct kvf_copy *copy,
                            uint32_t order,
                            void *stream,
                            struct kvf_route_info *info,
                            struct kvf_error **error);

// Checks the copies and starts them as one transfer.
kvf_status kvf_transfer_submit(const struct kvf_context *context,
                               const struct kvf_copy *copies,
                               size_t count,
                               uint32_t order,
                               void *stream,
                               const struct kvf_transfer_options *options,
                               struct kvf_transfer **transfer,
                               struct kvf_error **error);

// Stores 0 while the transfer is in flight, and 1 once everything has arrived. If it has ended
// otherwise, returns its error.
kvf_status kvf_transfer_poll(const struct kvf_transfer *transfer,
                             int *done,
                             struct kvf_error **error);

// Waits for the end, and fails if any position did not arrive. KVF_ERROR_TIMEOUT is not an end: the
// memory is still in use.
kvf_status kvf_transfer_wait(const struct kvf_transfer *transfer,
                             uint64_t timeout_ns,
                             struct kvf_error **error);

// Holds later work on `stream` until everything has arrived, and returns the failures known by then.
// The host waits, for `timeout_ns` at most, until the last GPU step is queued.
kvf_status kvf_transfer_wait_stream(const struct kvf_transfer *transfer,
                                    void *stream,
                                    uint64_t timeout_ns,
                                    struct kvf_error **error);

// Gives a new non-blocking eventfd that becomes readable when the transfer ends. The caller closes it.
kvf_status kvf_transfer_event_fd(const struct kvf_transfer *transfer,
                                 int *fd,
                                 struct kvf_error **error);

// Drops the pieces that have not started. The rest run on, so wait before reusing the memory.
kvf_status kvf_transfer_cancel(const struct kvf_transfer *transfer, struct kvf_error **error);

// After the end, gives a status for each of the `count` destination ids of copy number `copy`: KVF_OK
// if it arrived or was padding.
kvf_status kvf_transfer_statuses(const struct kvf_transfer *transfer,
                                 size_t copy,
                                 kvf_status *statuses,
                                 size_t count,
                                 struct kvf_error **error);

// After the end, gives the reason why one position did not arrive, or NULL if it did.
kvf_status kvf_transfer_reason(const struct kvf_transfer *transfer,
                               size_t copy,
                               size_t position,
                               struct kvf_error **reason,
                               struct kvf_error **error);

// Neither waits nor cancels, except that stages which are still held are cancelled.
void kvf_transfer_free(struct kvf_transfer *transfer);

// Lets a held stage go: at once with KVF_ORDER_NONE, or with KVF_ORDER_AFTER_STREAM after the work
// now queued on `stream`.
kvf_status kvf_stage_ready(const struct kvf_transfer *transfer,
                           uint32_t stage,
                           uint32_t order,
                           void *stream,
                           struct kvf_error **error);

// As kvf_transfer_wait, for one stage.
kvf_status kvf_stage_wait(const struct kvf_transfer *transfer,
                          uint32_t stage,
                          uint64_t timeout_ns,
                          struct kvf_error **error);

// As kvf_transfer_wait_stream, for one stage.
kvf_status kvf_stage_wait_stream(const struct kvf_transfer *transfer,
                                 uint32_t stage,
                                 void *stream,
                                 uint64_t timeout_ns,
                                 struct kvf_error **error);

// Starts a transfer that fills blocks, or ranges of them, with a KVF_PATTERN_*.
kvf_status kvf_blocks_fill(const struct kvf_context *context,
                           const struct kvf_side *blocks,
                           uint32_t pattern,
                           uint64_t value,
                           uint32_t order,
                           void *stream,
                           const struct kvf_transfer_options *options,
                           struct kvf_transfer **transfer,
                           struct kvf_error **error);

// Checks blocks against a pattern, and waits for the result. KVF_ERROR_CORRUPT names the first wrong
// coordinate.
kvf_status kvf_blocks_verify(const struct kvf_context *context,
                             const struct kvf_side *blocks,
                             uint32_t pattern,
                             uint64_t value,
                             uint32_t order,
                             void *stream,
                             const struct kvf_scan_options *options,
                             struct kvf_error **error);

// Gives one checksum for each id, of its whole block or its ranges, and waits for the result. The
// value is the same in every layout, tier and block id.
kvf_status kvf_blocks_checksum(const struct kvf_context *context,
                               const struct kvf_side *blocks,
                               uint32_t order,
                               void *stream,
                               const struct kvf_scan_options *options,
                               uint64_t *checksums,
                               struct kvf_error **error);

// Copies between raw pointers. `kind` is a KVF_KIND_*. NULLs, overlap, a wrong direction and a range
// that leaves its allocation are refused. The memory must stay valid until the transfer ends.
//
// In this call and the five after it, zero bytes succeeds without touching the driver, even with
// NULL memory or a NULL stream.
kvf_status kvf_bytes_copy(const struct kvf_context *context,
                          const void *src,
                          void *dst,
                          uint64_t bytes,
                          uint32_t kind,
                          uint32_t order,
                          void *stream,
                          const struct kvf_transfer_options *options,
                          struct kvf_transfer **transfer,
                          struct kvf_error **error);

// Sets bytes of system, pinned or device memory to `value`.
kvf_status kvf_bytes_memset(const struct kvf_context *context,
                            void *dst,
                            uint8_t value,
                            uint64_t bytes,
                            uint32_t order,
                            void *stream,
                            const struct kvf_transfer_options *options,
                            struct kvf_transfer **transfer,
                            struct kvf_error **error);

// Copies between buffers of any tiers, which the transfer keeps alive.
kvf_status kvf_buffer_copy(const struct kvf_context *context,
                           const struct kvf_buffer *src,
                           uint64_t src_offset,
                           const struct kvf_buffer *dst,
                           uint64_t dst_offset,
                           uint64_t bytes,
                           uint32_t order,
                           void *stream,
                           const struct kvf_transfer_options *options,
                           struct kvf_transfer **transfer,
                           struct kvf_error **error);

// Sets bytes of a buffer of any tier to `value`.
kvf_status kvf_buffer_memset(const struct kvf_context *context,
                             const struct kvf_buffer *dst,
                             uint64_t dst_offset,
                             uint8_t value,
                             uint64_t bytes,
                             uint32_t order,
                             void *stream,
                             const struct kvf_transfer_options *options,
                             struct kvf_transfer **transfer,
                             struct kvf_error **error);

// Queues a batch, with KVF_ORDER_ON_STREAM only. Its copies run in any order. Each pair from host
// arrays is checked as kvf_bytes_copy checks it, and no destination may overlap another pair.
kvf_status kvf_batch_copy(const struct kvf_context *context,
                          const struct kvf_batch *batch,
                          uint32_t order,
                          void *stream,
                          const struct kvf_transfer_options *options,
                          struct kvf_transfer **transfer,
                          struct kvf_error **error);

// Converts blocks from one form to another with one kernel, with KVF_ORDER_ON_STREAM only, and
// allocates no GPU or pinned memory. The kernel reads the tables in stream order, so they must stay
// valid until the transfer ends, and their entries are not checked. No destination may overlap
// another, or a source.
kvf_status kvf_blocks_permute(const struct kvf_context *context,
                              const struct kvf_permute *permute,
                              uint32_t order,
                              void *stream,
                              const struct kvf_transfer_options *options,
                              struct kvf_transfer **transfer,
                              struct kvf_error **error);

// Rounds `bytes` up to a multiple of 16, the kernels' widest access, or reports overflow.
kvf_status kvf_bytes_round_up(uint64_t bytes, uint64_t *rounded, struct kvf_error **error);

// Creates a block file for blocks of the dtype and geometry of `layout`, and reserves all its space.
// Free the result with kvf_cache_free, which does not flush.
kvf_status kvf_file_create(const char *path,
                           const struct kvf_layout *layout,
                           const struct kvf_file_create_options *options,
                           struct kvf_cache **file,
                           struct kvf_error **error);

// Opens a block file. A second handle for writing gets KVF_ERROR_BUSY.
kvf_status kvf_file_open(const char *path,
                         const struct kvf_file_open_options *options,
                         struct kvf_cache **file,
                         struct kvf_error **error);

// Makes a cache in the caller's own file: plain bytes where `layout` puts them, counted from `offset`,
// with no header, tags or verification. `fd` is duplicated.
kvf_status kvf_file_from_descriptor(int fd,
                                    uint64_t offset,
                                    const struct kvf_layout *layout,
                                    struct kvf_cache **file,
                                    struct kvf_error **error);

kvf_status kvf_file_describe(const struct kvf_cache *file,
                             struct kvf_file_info *info,
                             struct kvf_error **error);

// Says what `count` blocks hold, from `first_block` on, without reading payloads.
kvf_status kvf_file_list(const struct kvf_cache *file,
                         uint64_t first_block,
                         struct kvf_block_entry *entries,
                         size_t count,
                         struct kvf_error **error);

// Makes blocks empty. Their bytes stay on the disk until they are overwritten.
kvf_status kvf_file_discard(const struct kvf_cache *file,
                            const int64_t *blocks,
                            size_t count,
                            struct kvf_error **error);

// Makes every write and discard that has ended last through a power cut. After one failure, every
// flush of the handle fails.
kvf_status kvf_file_flush(const struct kvf_cache *file, struct kvf_error **error);

// Refuses new transfers, waits for those in flight, flushes, and lets another handle write. After
// KVF_ERROR_TIMEOUT, call it again. The handle must still be freed.
kvf_status kvf_file_close(const struct kvf_cache *file,
                          uint64_t timeout_ns,
                          struct kvf_error **error);

// Reads the headers of a .safetensors file, of the shards that an index names, or of a model's folder.
kvf_status kvf_checkpoint_open(const char *path,
                               struct kvf_checkpoint **checkpoint,
                               struct kvf_error **error);

// How many tensors it has, or 0 for NULL.
size_t kvf_checkpoint_count(const struct kvf_checkpoint *checkpoint);

// Describes a tensor. They are numbered in the order of the files and of the bytes in them.
kvf_status kvf_checkpoint_describe(const struct kvf_checkpoint *checkpoint,
                                   size_t index,
                                   struct kvf_tensor_info *info,
                                   struct kvf_error **error);

// Gives a tensor's number, or KVF_ERROR_NOT_FOUND. With a `name_length` of 0, `name` ends with a NUL.
kvf_status kvf_checkpoint_find(const struct kvf_checkpoint *checkpoint,
                               const char *name,
                               size_t name_length,
                               size_t *index,
                               struct kvf_error **error);

// How many pairs of metadata it has, or 0 for NULL.
size_t kvf_checkpoint_metadata_count(const struct kvf_checkpoint *checkpoint);

// Lends one pair of the files' "__metadata__", in order of key, for as long as the checkpoint lives.
kvf_status kvf_checkpoint_metadata(const struct kvf_checkpoint *checkpoint,
                                   size_t index,
                                   struct kvf_text *key,
                                   struct kvf_text *value,
                                   struct kvf_error **error);

void kvf_checkpoint_free(struct kvf_checkpoint *checkpoint);

// How many tensors there are, or 0 for NULL.
size_t kvf_tensors_count(const struct kvf_tensors *tensors);

kvf_status kvf_tensors_describe(const struct kvf_tensors *tensors,
                                size_t index,
                                struct kvf_tensor_info *info,
                                struct kvf_error **error);

// As kvf_checkpoint_find, by result name.
kvf_status kvf_tensors_find(const struct kvf_tensors *tensors,
                            const char *name,
                            size_t name_length,
                            size_t *index,
                            struct kvf_error **error);

// Gives a new handle to the buffer that holds a tensor, and the tensor's offset in it. The handle keeps
// the memory alive after the set is freed.
kvf_status kvf_tensors_buffer(const struct kvf_tensors *tensors,
                              size_t index,
                              struct kvf_buffer **buffer,
                              uint64_t *offset,
                              struct kvf_error **error);

// Gives a new DLManagedTensorVersioned, which keeps the memory alive until its deleter is called.
// `flags` are KVF_DLPACK_*. Pinned memory is described as the CPU's. F4 with an even last extent is
// described as pairs, as PyTorch takes it.
kvf_status kvf_tensors_export_dlpack(const struct kvf_tensors *tensors,
                                     size_t index,
                                     uint32_t flags,
                                     void **managed,
                                     struct kvf_error **error);

// Frees the memory that the upload allocated, except what a buffer or a DLPack tensor still holds.
void kvf_tensors_free(struct kvf_tensors *tensors);

// Makes an empty batch, which will use the context's threads and staging.
kvf_status kvf_upload_create(const struct kvf_context *context,
                             const struct kvf_checkpoint *checkpoint,
                             struct kvf_upload **upload,
                             struct kvf_error **error);

// Checks an entry and adds it. A refused entry leaves the batch as it was.
kvf_status kvf_upload_enqueue(const struct kvf_upload *upload,
                              const struct kvf_upload_entry *entry,
                              struct kvf_error **error);

// Adds every tensor of the checkpoint, whole and under its own name, or none if one is refused.
// `dtype` and `flags` are as in an entry.
kvf_status kvf_upload_enqueue_all(const struct kvf_upload *upload,
                                  uint32_t dtype,
                                  uint32_t flags,
                                  struct kvf_error **error);

// Loads the batch, once, and returns when every byte has arrived or nothing more will be written.
// With KVF_ORDER_AFTER_STREAM or KVF_ORDER_ON_STREAM, the first write follows the work now queued on
// `stream`. After a failure, what it allocated is freed and the caller's buffers hold undefined bytes.
kvf_status kvf_upload_finish(const struct kvf_upload *upload,
                             uint32_t order,
                             void *stream,
                             const struct kvf_upload_options *options,
                             struct kvf_tensors **tensors,
                             struct kvf_error **error);

// From any thread: makes kvf_upload_finish, now or later, stop soon with KVF_ERROR_CANCELLED.
kvf_status kvf_upload_cancel(const struct kvf_upload *upload, struct kvf_error **error);

void kvf_upload_free(struct kvf_upload *upload);

// Describes a cache for another process. `access` is a KVF_ACCESS_*. With a NULL `agent`, that
// process is on this machine, and the cache lies in device memory or a shared pool. With an agent it
// may be anywhere, any memory serves, and the agent keeps that memory until it ends.
kvf_status kvf_cache_export(const struct kvf_cache *cache,
                            const struct kvf_agent *agent,
                            uint32_t access,
                            struct kvf_export **exported,
                            struct kvf_error **error);

// The bytes to send, which live as long as the export. There are none for NULL.
const void *kvf_export_bytes(const struct kvf_export *exported, size_t *count);

// The file descriptors to send with them, in order. They belong to the export, which closes them.
const int *kvf_export_fds(const struct kvf_export *exported, size_t *count);

void kvf_export_free(struct kvf_export *exported);

// Gives the cache that a descriptor describes. `fds` stay the caller's, and may be closed at once. A
// descriptor made through an agent needs one here too, and the call waits for the peer to answer.
kvf_status kvf_cache_import(const struct kvf_context *context,
                            const struct kvf_agent *agent,
                            const void *bytes,
                            size_t byte_count,
                            const int *fds,
                            size_t fd_count,
                            struct kvf_cache **cache,
                            struct kvf_error **error);

// Sends a message to the agent that exported a remote cache: at once if `after` is NULL, or else when
// that transfer ends, however it does. The call does not wait, and nothing acknowledges the message.
kvf_status kvf_cache_notify(const struct kvf_cache *cache,
                            const struct kvf_transfer *after,
                            const void *message,
                            size_t count,
                            struct kvf_error **error);

// Loads NIXL, and starts an agent that listens on one network device.
//
// `device` names that device, such as "lo", "eth0" or "mlx5_0:1". `options` may be NULL. The new agent is
// stored in `agent`, and the caller frees it with kvf_agent_free.
//
// Returns KVF_OK; KVF_ERROR_UNSUPPORTED if NIXL cannot be loaded, or was loaded before a fork;
// KVF_ERROR_INVALID_ARGUMENT if `device` is malformed or differs from UCX_NET_DEVICES; or KVF_ERROR_REMOTE
// if NIXL cannot start on it.
//
// It blocks while NIXL loads and starts, and while another thread creates an agent. It waits for no peer.
kvf_status kvf_agent_create(const char *device,
                            const struct kvf_agent_options *options,
                            struct kvf_agent **agent,
                            struct kvf_error **error);

// Takes the oldest notification that peers have sent to `agent` with kvf_cache_notify.
//
// It blocks until there is one, for at most `timeout_ns`: 0 only looks, and KVF_FOREVER has no limit. The
// message is copied into `notification`, a struct of the caller's whose `size` is set. Nothing needs freeing.
//
// Returns KVF_OK; KVF_ERROR_TIMEOUT if none came; KVF_ERROR_REMOTE, once, if some were dropped because too
// many lay unread; or KVF_ERROR_UNSUPPORTED in a forked child.
kvf_status kvf_agent_receive(const struct kvf_agent *agent,
                             uint64_t timeout_ns,
                             struct kvf_notification *notification,
                             struct kvf_error **error);

// Frees the caller's handle `agent`, which may be NULL. It returns nothing, and cannot fail.
//
// The agent ends once the caches imported through it are gone too. Only then does it stop serving, and let
// go of the caches that it exported. If it ends in this call, the call blocks until its threads have stopped
// and those caches are released, which waits for the GPU if that frees device or pinned memory.
void kvf_agent_free(struct kvf_agent *agent);

// Makes an event on the context's GPU.
kvf_status kvf_event_create(const struct kvf_context *context,
                            struct kvf_event **event,
                            struct kvf_error **error);

// The event's descriptor, which lives as long as the event. It is empty for NULL.
const void *kvf_event_bytes(const struct kvf_event *event, size_t *count);

// Opens the event whose descriptor another process on this machine sent.
kvf_status kvf_event_import(const struct kvf_context *context,
                            const void *bytes,
                            size_t count,
                            struct kvf_event **event,
                            struct kvf_error **error);

// Marks the work now queued on `stream`, replacing any earlier mark.
kvf_status kvf_event_record(const struct kvf_event *event, void *stream, struct kvf_error **error);

// Holds later work on `stream` until the work that the latest record marked is done. The host does
// not wait.
kvf_status kvf_event_wait_stream(const struct kvf_event *event,
                                 void *stream,
                                 struct kvf_error **error);

void kvf_event_free(struct kvf_event *event);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* KVFERRY_H */
