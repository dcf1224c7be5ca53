/*
 * kvferry moves an LLM's KV cache and weights between GPU memory, host memory, files and
 * processes. These rules hold for every function, unless its comment says otherwise.
 *
 * Errors     A fallible call returns KVF_OK (0) or a KVF_ERROR_* status. If it fails and its last
 *            argument is not NULL, it also stores an error there, which the caller frees with
 *            kvf_error_free. Other outputs are written only on success. A refused call writes
 *            no data. A comment names the statuses that are particular to its call. Besides those,
 *            expect INVALID_ARGUMENT for a NULL or an unknown constant, NO_GPU for a stream or
 *            device memory in a context with no GPU, UNSUPPORTED for a handle from before a fork,
 *            and OUT_OF_MEMORY, CUDA, IO or INTERNAL when something fails underneath.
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
 * Blocking   A call waits for the GPU, a disk or a peer only where its comment says so. But one
 *            that queues GPU work may first compile a kernel, and the driver holds any caller
 *            whose stream is full. A timeout is in nanoseconds from the call, or KVF_FOREVER.
 * Threads    Every handle may be used from any thread, and from several at once. Callbacks run
 *            on any thread. They may call the library, but must not wait for a transfer. Only
 *            progress and interrupt callbacks, which run on the caller's thread, may wait for
 *            other transfers.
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

// The major version of this header. kvf_library_version gives the version of the library.
#define KVF_VERSION_MAJOR 0

// The minor version of this header.
#define KVF_VERSION_MINOR 1

// The patch version of this header.
#define KVF_VERSION_PATCH 0

// 1000000 * major + 1000 * minor + patch, to compare in an #if: version 1.2.3 is 1002003.
#define KVF_VERSION_NUMBER 1000

// IEEE 754 half precision.
#define KVF_DTYPE_F16 1

// bfloat16: the upper half of an F32.
#define KVF_DTYPE_BF16 2

// IEEE 754 single precision.
#define KVF_DTYPE_F32 3

// IEEE 754 double precision.
#define KVF_DTYPE_F64 4

// An 8-bit float with 4 bits of exponent and no infinity: PyTorch's float8_e4m3fn.
#define KVF_DTYPE_F8_E4M3 5

// An 8-bit float with 5 bits of exponent: PyTorch's float8_e5m2.
#define KVF_DTYPE_F8_E5M2 6

// An unsigned integer of 8 bits.
#define KVF_DTYPE_U8 7

// A signed integer of 8 bits.
#define KVF_DTYPE_I8 8

// An unsigned integer of 16 bits.
#define KVF_DTYPE_U16 9

// A signed integer of 16 bits.
#define KVF_DTYPE_I16 10

// An unsigned integer of 32 bits.
#define KVF_DTYPE_U32 11

// A signed integer of 32 bits.
#define KVF_DTYPE_I32 12

// An unsigned integer of 64 bits.
#define KVF_DTYPE_U64 13

// A signed integer of 64 bits.
#define KVF_DTYPE_I64 14

// A boolean in one byte. Only in checkpoints.
#define KVF_DTYPE_BOOL 64

// A complex number of two F32. Only in checkpoints.
#define KVF_DTYPE_C64 65

// An 8-bit power of two, which scales a block of narrow floats. Only in checkpoints.
#define KVF_DTYPE_F8_E8M0 66

// PyTorch's float8_e4m3fnuz, with no infinity or negative zero. Only in checkpoints.
#define KVF_DTYPE_F8_E4M3FNUZ 67

// PyTorch's float8_e5m2fnuz, with no infinity or negative zero. Only in checkpoints.
#define KVF_DTYPE_F8_E5M2FNUZ 68

// A packed 6-bit float with 2 bits of exponent. Only in checkpoints.
#define KVF_DTYPE_F6_E2M3 69

// A packed 6-bit float with 3 bits of exponent. Only in checkpoints.
#define KVF_DTYPE_F6_E3M2 70

// A 4-bit float, packed two to a byte. Only in checkpoints.
#define KVF_DTYPE_F4 71

// The blocks that ids name. There are six axes, to which no release will add.
#define KVF_AXIS_BLOCK 1

// The model's layers.
#define KVF_AXIS_LAYER 2

// Keys (0) and values (1).
#define KVF_AXIS_KV 3

// The tokens of one block.
#define KVF_AXIS_TOKEN 4

// The KV heads.
#define KVF_AXIS_HEAD 5

// The elements of one head's row.
#define KVF_AXIS_DIM 6

// Ordinary, pageable host memory.
#define KVF_TIER_SYSTEM 1

// Page-locked host memory, which every GPU can address.
#define KVF_TIER_PINNED 2

// One GPU's memory.
#define KVF_TIER_DEVICE 3

// A file. No buffer has this tier.
#define KVF_TIER_FILE 4

// Another process's memory, reached through NIXL. Only a cache has this tier.
#define KVF_TIER_REMOTE 5

// A cache keeps its values as they are.
#define KVF_CODEC_NONE 0

// A pool in host memory keeps its values packed, and gives every bit back. Copies pack and unpack on the way.
// A write must cover all the tokens and kv of its blocks, for any ranges of layers and heads.
#define KVF_CODEC_LOSSLESS 1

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

// Host threads read or write a file through staging.
#define KVF_ROUTE_FILE 6

// NIXL reads or writes another process's memory.
#define KVF_ROUTE_REMOTE 7

// Payload of the copies, fills, verifies and checksums that ended whole.
#define KVF_COUNTER_BYTES 1

// Transfers that have ended. One that took several routes counts for each.
#define KVF_COUNTER_TRANSFERS 2

// Transfers that failed or were cancelled.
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

// Bytes of files read or written with direct I/O.
#define KVF_COUNTER_DIRECT_IO_BYTES 9

// Bytes of files read or written through the page cache.
#define KVF_COUNTER_BUFFERED_IO_BYTES 10

// Rises when a reading finds that graph replays have skipped ids out of range since the last.
#define KVF_COUNTER_REPLAY_ID_ERRORS 11

// Destination ids that did not arrive because a file lacks their block, or holds it under another tag.
#define KVF_COUNTER_MISSES 12

// Payload that arrived. Unlike KVF_COUNTER_BYTES, it counts the ids that did arrive in a copy where
// others did not.
#define KVF_COUNTER_ARRIVED_BYTES 13

// Bytes of values that were packed: under KVF_ROUTE_KERNEL if the GPU did it, and else under KVF_ROUTE_CPU.
#define KVF_COUNTER_PACKED_RAW_BYTES 14

// What those came to. The difference is what packing saved.
#define KVF_COUNTER_PACKED_BYTES 15

// A transfer failed, other than by a miss or a cancel.
#define KVF_LOG_ERROR 1

// A slower way was taken.
#define KVF_LOG_WARNING 2

// A transfer was submitted, or has ended.
#define KVF_LOG_DEBUG 3

// As a device: a context for host memory and files, which needs no driver.
#define KVF_NO_DEVICE (-1)

// As a timeout in nanoseconds: none.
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

// Give each layer a stage of its own: the copy's layer n is stage `stage` + n. Layers travel in groups, so a held
// stage may wait for the next few to be let go, unless somebody waits for it.
#define KVF_COPY_BY_LAYER 2

// Hold each stage until kvf_stage_ready lets it go. Not with KVF_ORDER_ON_STREAM.
#define KVF_TRANSFER_HELD 1

// Return KVF_ERROR_BUSY where the submit would have to wait for the GPU or for host threads.
#define KVF_TRANSFER_NONBLOCKING 2

// One byte throughout. `value` is the byte.
#define KVF_PATTERN_CONSTANT 1

// `(block + layer + offset) % 256`, where offset counts the payload bytes of one (block, layer, kv)
// region in address order. `value` is 0.
#define KVF_PATTERN_SEQUENCE 2

// Bytes that depend on their logical coordinates alone. `value` is the seed.
#define KVF_PATTERN_RANDOM 3

// The copy goes whichever way its pointers say.
#define KVF_KIND_INFERRED 0

// From system or pinned memory to the GPU.
#define KVF_KIND_HOST_TO_DEVICE 1

// From the GPU to system or pinned memory.
#define KVF_KIND_DEVICE_TO_HOST 2

// Within the GPU.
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

// Convert F16, BF16 and F32 to `dtype`, and load every other tensor as stored instead of refusing it.
#define KVF_ENTRY_FLOATS_ONLY 1

// As KVF_ENTRY_FLOATS_ONLY, but load a tensor that is named as a scale, such as `weight_scale_inv` or
// `input_scale`, as stored.
#define KVF_ENTRY_KEEP_SCALES 2

// For kvf_upload_stream alone: give the tensors in the order that they were enqueued.
#define KVF_UPLOAD_KEEP_ORDER 4

// Give a DLManagedTensor, for consumers older than DLPack 1.0.
#define KVF_DLPACK_LEGACY 1

// Drop the files from the page cache as they are read, and bypass it for what it lacks.
#define KVF_UPLOAD_RELEASE_PAGE_CACHE 1

// Read what the page cache lacks with direct I/O, which leaves the cache as it was. By default reads fill
// it, so that the ranks which load one checkpoint read the disk once between them.
#define KVF_UPLOAD_BYPASS_PAGE_CACHE 2

// The holder of the descriptor may use the cache as a source.
#define KVF_ACCESS_READ_ONLY 1

// The holder may also use it as a destination.
#define KVF_ACCESS_WRITABLE 2

// The most bytes in a notification.
#define KVF_MAX_MESSAGE_BYTES 1024

// As a budget of kvf_store_open: keep the store's own, which for a new store is 0.
#define KVF_KEEP_BUDGET 18446744073709551615ull

// kvf_store_open keeps what this process puts as it is, and not packed with KVF_CODEC_LOSSLESS. Any process
// reads both kinds.
#define KVF_STORE_NO_CODEC 1

// kvf_store_open accepts a damaged index, and keeps what can be saved of it. kvf_store_verify drops or mends
// what is damaged.
#define KVF_STORE_REPAIR 2

// The keys of a call are no prefix, as for a sliding window or Mamba's state: each is held and evicted on its
// own.
#define KVF_BIND_NO_PREFIX 1

// The key's last part came.
#define KVF_KEY_STORED 1

// The key left its last tier, or was removed or found damaged.
#define KVF_KEY_EVICTED 2

// The whole space was cleared. The event has no key.
#define KVF_KEY_CLEARED 3

// Also keep the keys in the memory tier: those that are there now, and those that a prefetch or a get brings.
#define KVF_HOLD_IN_MEMORY 1

// The longest key of a store, in bytes. The shortest is 1.
#define KVF_MAX_KEY_BYTES 64

// The most keys in one call.
#define KVF_MAX_KEYS 16777216

// A NIXL endpoint that serves this process's exports and reaches other agents'.
typedef struct kvf_agent kvf_agent;

// One space of a store's keys, with this process's caches. It keeps those and the store alive.
//
// Its calls take keys as three arguments. `keys` has their bytes end to end, `lengths` says how many belong to
// each, from 1 to KVF_MAX_KEY_BYTES, and `count` is how many keys there are, KVF_MAX_KEYS at most. They are in
// the order of their prefix: a later one is useless without those before it.
typedef struct kvf_binding kvf_binding;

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

// Keeps keys from being evicted until it is freed, or its process ends. They can still be removed. It keeps its
// binding alive.
typedef struct kvf_hold kvf_hold;

// A dtype and a list of axes with extents and strides. It holds no memory.
typedef struct kvf_layout kvf_layout;

// Collects the ends of any number of transfers and stages, of any contexts, behind one descriptor.
typedef struct kvf_queue kvf_queue;

// All of a context's figures at one time. It never changes, and does not keep its context alive.
typedef struct kvf_snapshot kvf_snapshot;

// KV blocks under keys, within a budget of memory and of disk, for every process that opens its folder.
//
// Any call on a store, a binding or a hold returns KVF_ERROR_BUSY if another process was stopped in the
// microseconds for which it had the store's index.
typedef struct kvf_store kvf_store;

// The entries of an upload, which come one by one while the next are being read.
typedef struct kvf_tensor_stream kvf_tensor_stream;

// The results of an upload, numbered in the order that they were enqueued.
typedef struct kvf_tensors kvf_tensors;

// Copies that were submitted together. One that was captured into a graph can only be freed.
typedef struct kvf_transfer kvf_transfer;

// A batch of tensors to load from one checkpoint. Nothing is read or written before kvf_upload_finish or
// kvf_upload_stream.
typedef struct kvf_upload kvf_upload;

// The result of a fallible call. Later releases may add values.
typedef int32_t kvf_status;

// The CUDA driver, as kvf_driver_describe reports it.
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

// One GPU, as kvf_device_describe reports it.
typedef struct kvf_device_info {
    size_t size;
    // Its product name, which ends with a NUL.
    char name[256];
    // All of its memory, free or not.
    uint64_t memory_bytes;
    // How many streaming multiprocessors it has.
    uint32_t multiprocessors;
    // 10 * major + minor.
    uint32_t compute_capability;
} kvf_device_info;

// Takes the `user_data` that was given with it, a KVF_LOG_* `level`, and one `line`, which lives until it
// returns. It runs on any thread, the library's too, and on several at once. It must not wait for a
// transfer.
typedef void (*kvf_log_callback)(void *user_data, uint32_t level, const char *line);

// Says that the library has made its last use of what the caller lent. It runs once, with the `user_data`
// that was given with it, on whichever thread lets go last: the caller's, in a free, or the library's. It
// never runs inside a CUDA host function. It may call the library, but must not wait for a transfer or
// drain a context.
typedef void (*kvf_release_callback)(void *user_data);

// Options of kvf_context_create.
typedef struct kvf_context_options {
    size_t size;
    // The most host staging, at least 1 MiB. The default is 512 MiB, allocated only as it is needed.
    uint64_t staging_bytes;
    // Host threads for each route, KVF_MAX_THREADS at most. The default is what the affinity mask and
    // cgroup allow, up to 16.
    uint32_t threads;
    // The most thread blocks in any kernel, which caps how much of the GPU a transfer takes. The default is
    // no cap.
    uint32_t max_thread_blocks;
    // Where log lines go, or NULL for nowhere. It may be called until `log_release` is.
    kvf_log_callback log;
    // The first argument of `log` and `log_release`.
    void *log_user_data;
    // Runs once, after the last line, or is NULL. It does not run if kvf_context_create fails.
    kvf_release_callback log_release;
    // The least important KVF_LOG_* level to log. The default is KVF_LOG_WARNING.
    uint32_t log_level;
    uint32_t reserved;
} kvf_context_options;

// The extent of every axis. An axis that a cache lacks has extent 1.
typedef struct kvf_geometry {
    // Blocks in the cache.
    uint64_t blocks;
    // Layers of the model that the cache holds.
    uint64_t layers;
    // 2 for keys and values, 1 for one of them or for MLA.
    uint64_t kv;
    // Tokens in a block.
    uint64_t tokens;
    // KV heads that the cache holds.
    uint64_t heads;
    // Elements in a head's row.
    uint64_t dim;
} kvf_geometry;

// One axis of a layout, or one part of a split axis.
typedef struct kvf_stride {
    // A KVF_AXIS_*.
    uint64_t axis;
    // How many coordinates it has.
    uint64_t extent;
    // From one coordinate to the next; 0 for an axis that chooses a buffer.
    uint64_t bytes;
} kvf_stride;

// A layout, as kvf_layout_describe reports it.
typedef struct kvf_layout_info {
    size_t size;
    // The extent of each axis. That of a split axis is the product of its parts.
    struct kvf_geometry geometry;
    // How many buffers a cache of this layout has.
    uint64_t buffer_count;
    // The least size of each buffer.
    uint64_t buffer_bytes;
    // The payload of one block, without padding.
    uint64_t block_bytes;
    // The axes, outermost first.
    struct kvf_stride strides[KVF_MAX_STRIDES];
    // How many of `strides` are in use.
    size_t stride_count;
    // How many of the first `strides` choose a buffer.
    uint32_t buffer_axes;
    // A KVF_DTYPE_*.
    uint32_t dtype;
} kvf_layout_info;

// Options of kvf_buffer_allocate and kvf_cache_allocate.
typedef struct kvf_allocate_options {
    size_t size;
    // A power of two up to 1 GiB. The default is a page on the host, and 256 bytes on the GPU.
    uint64_t alignment;
    // The NUMA node to take host memory from, or NULL for the system's choice. Where the system refuses to
    // bind memory, as many containers do, it comes from any node and a warning is logged.
    const uint32_t *numa_node;
    // KVF_ALLOCATE_* flags.
    uint32_t flags;
    uint32_t reserved;
    // A KVF_CODEC_*. Only for kvf_cache_allocate, in system or pinned memory.
    uint32_t codec;
    // Zero.
    uint32_t reserved_2;
    // The most memory that a pool with a codec takes. The default is room for any data. Under a smaller budget,
    // a block that finds no room fails alone with KVF_ERROR_NO_ROOM, and keeps what it held.
    uint64_t budget_bytes;
} kvf_allocate_options;

// Options of kvf_buffer_borrow and kvf_cache_borrow.
typedef struct kvf_borrow_options {
    size_t size;
    // The KVF_TIER_* that the memory is claimed to be, or 0 to take it for what it is.
    uint32_t tier;
    // KVF_BORROW_* flags.
    uint32_t flags;
    // With KVF_BORROW_REGISTER, pin this many bytes a call, for drivers that refuse a huge range. The
    // default is all at once.
    uint64_t register_piece_bytes;
    // Runs once the memory is no longer used, or is NULL. It does not run if the borrow fails.
    kvf_release_callback release;
    // The argument of `release`.
    void *release_user_data;
} kvf_borrow_options;

// A buffer, as kvf_buffer_describe reports it.
typedef struct kvf_buffer_info {
    size_t size;
    // A host address, or a device address for device memory.
    void *pointer;
    // Its size.
    uint64_t bytes;
    // A KVF_TIER_*.
    uint32_t tier;
    // The GPU that holds device memory, or KVF_NO_DEVICE.
    int32_t device;
    // 1 if writes are refused, and otherwise 0.
    uint32_t read_only;
    uint32_t reserved;
} kvf_buffer_info;

// A cache, as kvf_cache_describe reports it.
typedef struct kvf_cache_info {
    size_t size;
    // A KVF_TIER_*. Host buffers that are not all pinned count as system memory.
    uint32_t tier;
    // The GPU that holds device memory, or KVF_NO_DEVICE.
    int32_t device;
    // 1 if writes are refused, and otherwise 0.
    uint32_t read_only;
    uint32_t reserved;
    // A KVF_CODEC_*.
    uint32_t codec;
    // Zero.
    uint32_t reserved_2;
} kvf_cache_info;

// `count` coordinates from `start`.
typedef struct kvf_range {
    // The first coordinate.
    uint64_t start;
    // How many coordinates there are.
    uint64_t count;
} kvf_range;

// A cache, ids into it, and the ranges that take part.
typedef struct kvf_side {
    size_t size;
    // The cache that the ids point into. Its handle may be freed once the call returns.
    const struct kvf_cache *cache;
    // Block ids, or with KVF_IDS_SLOTS token slots. On the host, an id out of range is refused.
    const void *ids;
    // How many ids there are, KVF_MAX_IDS at most.
    size_t id_count;
    // KVF_DTYPE_I32 or KVF_DTYPE_I64.
    uint32_t id_dtype;
    // KVF_IDS_* flags.
    uint32_t id_flags;
    // The layers that take part, or NULL for all.
    const struct kvf_range *layers;
    // {0, 1} for keys alone, {1, 1} for values alone, or NULL for all.
    const struct kvf_range *kv;
    // The heads that take part, or NULL for all.
    const struct kvf_range *heads;
    // The tokens that take part, counted along the whole sequence that the ids spell, or NULL for all.
    const struct kvf_range *tokens;
    // For a block file, one tag for each id: what a write stores, or what a read expects. Or NULL,
    // with which whole blocks that come unchanged from another block file keep their tags.
    const uint64_t *tags;
} kvf_side;

// Copies the tokens of `src` to those of `dst`, in order.
typedef struct kvf_copy {
    size_t size;
    // What is read.
    const struct kvf_side *src;
    // What is written. It has as many tokens, layers, kv, heads and dim as `src`.
    const struct kvf_side *dst;
    // For a cast with FP8 on one side: one scale, or one for each (layer, kv) of that whole cache.
    // The real value is the stored value times its scale. The default is 1.
    const float *scales;
    // How many scales there are, KVF_MAX_SCALES at most. It is 0 without KVF_COPY_CAST.
    size_t scale_count;
    // KVF_COPY_* flags.
    uint32_t flags;
    // A stage can be let go or awaited alone. Lower stages go first.
    uint32_t stage;
    // A KVF_ROUTE_* to demand, or 0 to let the planner choose.
    uint32_t route;
    uint32_t reserved;
} kvf_copy;

// The way that a copy would take, as kvf_copy_explain reports it.
typedef struct kvf_route_info {
    size_t size;
    // A KVF_ROUTE_*.
    uint32_t route;
    uint32_t reserved;
    // The longest run that is contiguous on both sides, or 0 for a file or a remote cache.
    uint64_t run_bytes;
    // Why, in words for people. It ends with a NUL.
    char reason[128];
} kvf_route_info;

// Options of every call that starts a transfer.
typedef struct kvf_transfer_options {
    size_t size;
    // On the context's streams, a higher priority overtakes a lower. Above 0 is urgent.
    int32_t priority;
    // KVF_TRANSFER_* flags. They must be 0 where the call waits, as a NULL `transfer` asks.
    uint32_t flags;
    // Names the transfer in errors, logs and NVTX ranges, or is NULL.
    const char *label;
    // A transfer of any context to start after, or NULL. If that does not arrive whole, this one is cancelled.
    // Its handle may be freed once the call returns. Not with KVF_ORDER_ON_STREAM.
    const struct kvf_transfer *after;
} kvf_transfer_options;

// What a transfer came to, as kvf_transfer_describe reports it.
typedef struct kvf_transfer_info {
    size_t size;
    // The payload that arrived, as the destinations hold it.
    uint64_t arrived_bytes;
    // Nanoseconds from the submit until its first piece started or was queued on the GPU, or until its end if
    // none did.
    uint64_t queued_ns;
    // Nanoseconds from then until its end was seen.
    uint64_t running_ns;
} kvf_transfer_info;

// The end of a transfer or stage that a queue was watching.
typedef struct kvf_completion {
    // The token that kvf_queue_watch was given.
    uint64_t token;
    // What kvf_transfer_wait or kvf_stage_wait now returns. Call that for the message.
    kvf_status status;
    uint32_t reserved;
} kvf_completion;

// One figure of a snapshot. Later releases may add names and directions.
typedef struct kvf_sample {
    // What it counts, such as "arrived_bytes". It ends with a NUL.
    char name[48];
    // Such as "host_to_device" or "read", or "" for a figure of a whole route. It ends with a NUL.
    char direction[24];
    // A KVF_ROUTE_*, or 0 for a figure of the whole context.
    uint32_t route;
    uint32_t reserved;
    // In a histogram, the value counts the transfers that took this many nanoseconds at most, and the last
    // bound is KVF_FOREVER. Elsewhere it is 0.
    uint64_t bound_ns;
    // The figure.
    uint64_t value;
} kvf_sample;

// Is asked, with the `user_data` that was given with it, whether a verify or a checksum should stop. It
// runs on the calling thread, about every 50 ms, and never after the call has returned. Returning other
// than 0 makes the call stop soon with KVF_ERROR_CANCELLED.
typedef int (*kvf_interrupt_callback)(void *user_data);

// Options of a verify or a checksum.
typedef struct kvf_scan_options {
    size_t size;
    // Can stop the call, or is NULL.
    kvf_interrupt_callback interrupt;
    // The argument of `interrupt`.
    void *interrupt_user_data;
} kvf_scan_options;

// Many copies, each from `src[i]` to `dst[i]`.
typedef struct kvf_batch {
    size_t size;
    // The address that each pair reads.
    const void *const *src;
    // The address that each pair writes.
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
    // The table of pointers to what is read.
    const void *const *src;
    // The table of pointers to what is written. It cannot be `src`.
    void *const *dst;
    // How many blocks there are, and the five dimensions of one.
    struct kvf_geometry geometry;
    // The KVF_FORM_* that `src` points to.
    uint32_t src_form;
    // The KVF_FORM_* that `dst` points to.
    uint32_t dst_form;
    // A KVF_DTYPE_*.
    uint32_t dtype;
    uint32_t reserved;
} kvf_permute;

// Options of kvf_file_create.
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

// Options of kvf_file_open.
typedef struct kvf_file_open_options {
    size_t size;
    // Refuse a file that was created under another identity. NULL accepts any.
    const char *identity;
    // KVF_FILE_READ_ONLY and KVF_FILE_BUFFERED.
    uint32_t flags;
    uint32_t reserved;
} kvf_file_open_options;

// A file, as kvf_file_describe reports it.
typedef struct kvf_file_info {
    size_t size;
    // What it was created under, or the empty string. It lives as long as the cache's handle.
    const char *identity;
    // Layers in a part, which is the least that can be written. It is 1 for a caller's descriptor.
    uint64_t part_layers;
    // Heads in a part. It is 1 for a caller's descriptor.
    uint64_t part_heads;
} kvf_file_info;

// What a file's table says of one block.
typedef struct kvf_block_entry {
    // A KVF_BLOCK_*.
    uint32_t state;
    // 1 if the block has a tag, and otherwise 0.
    uint32_t has_tag;
    // The tag that it was written with, or 0 if it has none.
    uint64_t tag;
} kvf_block_entry;

// Options of kvf_checkpoint_open_with.
typedef struct kvf_checkpoint_options {
    size_t size;
    // Which of a folder's variants to read, such as "fp16" for model.fp16.safetensors, or NULL for none.
    const char *variant;
} kvf_checkpoint_options;

// A string that the library lends. It ends with a NUL, which `length` leaves out, and may hold others.
typedef struct kvf_text {
    // Its first byte. The handle that gave it owns it.
    const char *data;
    // Its size in bytes.
    size_t length;
} kvf_text;

// A stored or a loaded tensor. Its pointers live as long as the handle that gave it.
typedef struct kvf_tensor_info {
    size_t size;
    // A stored tensor's name in the checkpoint, or a loaded one's result name.
    struct kvf_text name;
    // The dtype as safetensors spells it, such as "BF16".
    const char *dtype_name;
    // A KVF_DTYPE_*.
    uint32_t dtype;
    // How many dimensions it has: 0 for a scalar.
    uint32_t rank;
    // `rank` extents, outermost first.
    const uint64_t *shape;
    // The size of its elements together.
    uint64_t bytes;
    // A loaded tensor's first element: a host or a device address. NULL for a stored one.
    void *pointer;
    // A loaded tensor's `rank` strides in bytes. NULL for a stored one, for a scalar, and for F4 and F6,
    // which are dense.
    const uint64_t *strides;
    // A loaded tensor's KVF_TIER_*, and KVF_TIER_FILE for a stored one.
    uint32_t tier;
    // The GPU that holds it, or KVF_NO_DEVICE.
    int32_t device;
} kvf_tensor_info;

// One tensor to load, or one slice of it. The view applies first, then the ranges and steps, then the shard.
typedef struct kvf_upload_entry {
    size_t size;
    // The stored tensor.
    const char *name;
    // The bytes in `name`, or 0 if it ends with a NUL.
    size_t name_length;
    // What the result is called, or NULL for the same.
    const char *result_name;
    // The bytes in `result_name`, or 0 if it ends with a NUL.
    size_t result_name_length;
    // Ranges of the leading dimensions. The other dimensions are whole.
    const struct kvf_range *ranges;
    // How many ranges there are: 0 for the whole tensor.
    size_t range_count;
    // The KVF_DTYPE_* to cast to, or 0 to load as stored.
    uint32_t dtype;
    // KVF_ENTRY_* flags.
    uint32_t flags;
    // The destination, or NULL to have the library allocate it.
    const struct kvf_buffer *buffer;
    // Bytes from the start of `buffer` to the first element.
    uint64_t offset;
    // The stride in bytes in `buffer` for every dimension, or NULL for dense and row-major.
    const uint64_t *strides;
    // How many strides there are.
    size_t stride_count;
    // The shape to see the stored elements in, which must have as many, or NULL for the stored shape.
    const uint64_t *view;
    // How many dimensions `view` has.
    size_t view_count;
    // For the leading dimensions: take every so many indices, from the start of the range. 1 takes them all.
    const uint64_t *steps;
    // How many steps there are.
    size_t step_count;
    // The dimension that is cut into `shard_ranks` equal parts.
    size_t shard_axis;
    // The part to take, from 0.
    uint64_t shard_rank;
    // How many parts there are, or 0 for no shard. The dimension must divide by it.
    uint64_t shard_ranks;
    // A tensor of the checkpoint to multiply by as `dtype` widens FP8, or NULL. It is F32, BF16, F16 or
    // F8_E8M0, and has one value, one a row, or one a block of the stored tensor, whatever part is taken.
    const char *scale_name;
    // The bytes in `scale_name`, or 0 if it ends with a NUL.
    size_t scale_name_length;
    // The extents, in the stored tensor's last dimensions, of the block that shares one value of the scale,
    // or NULL if the two shapes imply them.
    const uint64_t *scale_block;
    // How many extents `scale_block` has.
    size_t scale_block_count;
} kvf_upload_entry;

// Options of kvf_upload_stream.
typedef struct kvf_tensor_stream_options {
    size_t size;
    // The KVF_TIER_* of the tensors. The default is the context's GPU if it has one, or else system memory.
    uint32_t tier;
    // KVF_UPLOAD_* flags.
    uint32_t flags;
    // The most memory for staging and for tensors that the caller has not kept. The default is 1 GiB. A
    // larger tensor still comes, alone.
    uint64_t window_bytes;
} kvf_tensor_stream_options;

// Is told, with the `user_data` that was given with it, that `done_bytes` of `total_bytes` have arrived. It
// runs on the thread that called kvf_upload_finish: at the start, about every 50 ms, and after the last
// byte, but never after that call has returned. Returning other than 0 cancels what is left of the upload.
// kvf_store_verify calls it likewise, after each batch of blocks.
typedef int (*kvf_progress_callback)(void *user_data, uint64_t done_bytes, uint64_t total_bytes);

// Options of kvf_upload_finish.
typedef struct kvf_upload_options {
    size_t size;
    // The KVF_TIER_* for entries with no buffer. The default is the context's GPU if it has one, or
    // else system memory.
    uint32_t tier;
    // KVF_UPLOAD_* flags.
    uint32_t flags;
    // Follows the upload and can cancel it, or is NULL.
    kvf_progress_callback progress;
    // The first argument of `progress`.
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
    // What the sender passed to kvf_cache_notify, in the first `count` bytes. No NUL is added.
    uint8_t message[KVF_MAX_MESSAGE_BYTES];
    // How many bytes of `message` were sent.
    size_t count;
} kvf_notification;

// Options of kvf_store_open.
typedef struct kvf_store_options {
    size_t size;
    // KVF_STORE_NO_CODEC and KVF_STORE_REPAIR.
    uint32_t flags;
    uint32_t reserved;
} kvf_store_options;

// Options of kvf_store_verify.
typedef struct kvf_store_verify_options {
    size_t size;
    // Is told the bytes that are checked, and about how many there are, or is NULL. It must return 0, since a
    // check cannot be cancelled.
    kvf_progress_callback progress;
    // The first argument of `progress`.
    void *progress_user_data;
    // KVF_STORE_REPAIR.
    uint32_t flags;
    uint32_t reserved;
} kvf_store_verify_options;

// What kvf_store_verify found.
typedef struct kvf_store_verification {
    size_t size;
    // The parts of keys that were read.
    uint64_t parts;
    // Their bytes.
    uint64_t bytes;
    // Those of them that are damaged, or could not be read.
    uint64_t damaged_parts;
    // The records of the index file that are damaged, and one more if its header is.
    uint64_t damaged_records;
} kvf_store_verification;

// One of the caches that a space has under each key, as this process has it.
typedef struct kvf_member {
    size_t size;
    // Tells it from the space's other caches. NULL is the empty string.
    const char *name;
    // A cache in host or GPU memory, to put blocks from and get them into. Its handle may be freed once the call
    // returns.
    const struct kvf_cache *cache;
    // In place of `cache`, only its dtype and geometry, for a process that does not have it, such as a scheduler.
    const struct kvf_layout *layout;
    // Which of the model's layers its first one is.
    uint64_t first_layer;
    // The model's layers, or 0 if it has them all.
    uint64_t total_layers;
    // Which of the model's heads its first one is.
    uint64_t first_head;
    // The model's heads, or 0 if it has them all.
    uint64_t total_heads;
} kvf_member;

// Options of kvf_store_bind.
typedef struct kvf_bind_options {
    size_t size;
    // Whose GPU and threads move the blocks, or NULL for the store's context. Its handle may be freed once the
    // call returns.
    const struct kvf_context *context;
    // KVF_BIND_NO_PREFIX.
    uint32_t flags;
    uint32_t reserved;
} kvf_bind_options;

// One change to the keys of a space.
typedef struct kvf_key_event {
    // A KVF_KEY_*. Later releases may add kinds.
    uint32_t kind;
    // How many bytes of `key` count.
    uint32_t length;
    // The key, and then zeros.
    uint8_t key[64];
} kvf_key_event;

// What kvf_binding_feed read.
typedef struct kvf_feed_info {
    size_t size;
    // How many events it stored. If that is the capacity, there may be more.
    size_t count;
    // Where the next call goes on.
    uint64_t cursor;
    // 1 if changes since the given cursor are lost, some of which may have been this space's, and otherwise 0.
    uint32_t has_dropped;
    uint32_t reserved;
} kvf_feed_info;

// One space of a store. Each string ends with a NUL.
typedef struct kvf_space {
    // 32 hexadecimal digits, which depend on the identity and the geometry alone.
    char id[40];
    // The identity. A long one is cut.
    char identity[256];
    // The geometry of each cache, for people. A long one is cut.
    char geometry[256];
    // The values of one key, as an engine holds them.
    uint64_t block_bytes;
    // The keys that are there.
    uint64_t keys;
    // Their room, each counted once.
    uint64_t stored_bytes;
    // Its blocks in the memory tier.
    uint64_t memory_bytes;
    // Its blocks in the disk tier.
    uint64_t disk_bytes;
} kvf_space;

// The call succeeded.
#define KVF_OK 0

// The request was refused as malformed, before any write.
#define KVF_ERROR_INVALID_ARGUMENT 1

// The request is well formed, but this machine, tier or route cannot serve it.
#define KVF_ERROR_UNSUPPORTED 2

// There is no usable CUDA driver or GPU.
#define KVF_ERROR_NO_GPU 3

// Host, pinned or device memory ran out.
#define KVF_ERROR_OUT_OF_MEMORY 4

// The CUDA driver reported an error.
#define KVF_ERROR_CUDA 5

// A wait reached its deadline. The transfer goes on, and its memory is still in use. No transfer
// ends with this status.
#define KVF_ERROR_TIMEOUT 6

// The work was cancelled, by a call or by a callback.
#define KVF_ERROR_CANCELLED 7

// The call would have blocked, or something else holds the resource.
#define KVF_ERROR_BUSY 8

// A system call failed.
#define KVF_ERROR_IO 9

// Data is damaged, or is not what was expected.
#define KVF_ERROR_CORRUPT 10

// A file, tensor, block or key does not exist.
#define KVF_ERROR_NOT_FOUND 11

// Another process or the link to it failed.
#define KVF_ERROR_REMOTE 12

// A bug in this library.
#define KVF_ERROR_INTERNAL 13

// A block found no room in a pool's budget, and keeps what it held; or all that a store could evict is held.
#define KVF_ERROR_NO_ROOM 14

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// Returns the status of `error`, which is what the failed call returned, or KVF_OK for NULL.
kvf_status kvf_error_status(const struct kvf_error *error);

// Returns the errno behind `error`, such as ENOENT for a missing file or EEXIST for one that is in the way.
// It is 0 for NULL, and where the system was not the cause, as for a missing block or tensor.
int kvf_error_errno(const struct kvf_error *error);

// Returns the message of `error`, or "" for NULL. The error owns the string, which lives until
// kvf_error_free.
const char *kvf_error_message(const struct kvf_error *error);

// Frees `error` and its message. NULL is ignored.
void kvf_error_free(struct kvf_error *error);

// Returns the version of the library that is running, such as "1.2.3", as a string that is never freed.
// KVF_VERSION_NUMBER gives the header's.
const char *kvf_library_version(void);

// Returns the bytes in one element of `dtype`, a KVF_DTYPE_* that a cache can have, or 0 for any other
// value.
uint64_t kvf_dtype_size(uint32_t dtype);

// Describes the CUDA driver in `info`, whose `size` the caller sets. The process's first use of the driver
// blocks while that is loaded and started.
//
// Returns KVF_ERROR_NO_GPU, with a message that says what is missing, if there is no usable driver.
kvf_status kvf_driver_describe(struct kvf_driver_info *info,
                               struct kvf_error **error);

// Describes GPU number `device`, counted from 0, in `info`, whose `size` the caller sets. It makes no
// context on the GPU. The process's first use of the driver blocks while that is loaded and started.
//
// Returns KVF_ERROR_NO_GPU if there is no usable driver, or no such GPU.
kvf_status kvf_device_describe(int32_t device,
                               struct kvf_device_info *info,
                               struct kvf_error **error);

// Makes a context, and stores it in `context` for the caller to free with kvf_context_free.
//
// - `device`: a GPU's number, or KVF_NO_DEVICE for host memory and files, which need no driver.
// - `options`: NULL for the defaults. Its log callback runs on any thread, and can outlive kvf_context_free
//   while transfers or uploads remain. Keep its data valid until `log_release` runs.
//
// With a GPU, it blocks while the driver starts and makes the GPU's primary context, unless the process has
// those already. Returns KVF_ERROR_NO_GPU if there is no usable driver or no such GPU, or if its compute
// capability is below 7.5.
kvf_status kvf_context_create(int32_t device,
                              const struct kvf_context_options *options,
                              struct kvf_context **context,
                              struct kvf_error **error);

// Blocks until no transfer of `context` is in flight, for `timeout_ns` nanoseconds at most, or KVF_FOREVER.
// Call it to shut down, and never from a callback. It waits for held stages too, but not for the replays of
// a graph, and it does not refuse new transfers.
//
// Returns KVF_OK however the transfers ended, or KVF_ERROR_TIMEOUT if some still use their memory.
kvf_status kvf_context_drain(const struct kvf_context *context,
                             uint64_t timeout_ns,
                             struct kvf_error **error);

// Stores in `value` one figure that `context` has kept since it was made. It does not block.
//
// - `counter`: a KVF_COUNTER_*.
// - `route`: the KVF_ROUTE_* to count, or 0 for all.
kvf_status kvf_context_counter(const struct kvf_context *context,
                               uint32_t counter,
                               uint32_t route,
                               uint64_t *value,
                               struct kvf_error **error);

// Frees `context`, or ignores NULL. It never waits for a transfer: those in flight run to their end, and
// buffers and caches stay valid. With none in flight, it blocks while the context's threads exit and its
// staging and GPU memory are freed.
void kvf_context_free(struct kvf_context *context);

// Makes a layout from text, and stores it in `layout` for the caller to free with kvf_layout_free.
//
// - `axes`: an axis string, such as "layer / kv block token head dim", or a preset: "nhd", "hnd",
//   "operational", "fully_contiguous", "universal" or "layer_separate". Axes run from outermost to
//   innermost, and those before a "/" choose a buffer. "axis:N" gives the extent of one part of a split
//   axis, and "axis@N" a stride in bytes where there is padding.
// - `dtype`: a KVF_DTYPE_* that a cache can have.
// - `geometry`: the extent of each axis.
//
// Returns KVF_ERROR_INVALID_ARGUMENT if the text is malformed or does not fit the geometry.
kvf_status kvf_layout_parse(const char *axes,
                            uint32_t dtype,
                            const struct kvf_geometry *geometry,
                            struct kvf_layout **layout,
                            struct kvf_error **error);

// Makes a layout from strides, and stores it in `layout` for the caller to free with kvf_layout_free.
//
// - `strides`, `count`: the axes, outermost first, KVF_MAX_STRIDES at most. An axis that appears twice is
//   split, its first part the more significant. One that is left out has extent 1.
// - `buffer_axes`: how many of the first axes choose among separate buffers, in row-major order.
// - `dtype`: a KVF_DTYPE_* that a cache can have.
kvf_status kvf_layout_create(const struct kvf_stride *strides,
                             size_t count,
                             uint32_t buffer_axes,
                             uint32_t dtype,
                             struct kvf_layout **layout,
                             struct kvf_error **error);

// Describes `layout` in `info`, whose `size` the caller sets.
kvf_status kvf_layout_describe(const struct kvf_layout *layout,
                               struct kvf_layout_info *info,
                               struct kvf_error **error);

// Finds where the region at `block`, `layer` and `kv` starts in `layout`. Stores the number of its buffer
// in `buffer`, and its offset there, in bytes, in `offset`. Inside the region, token, head and dim step as
// kvf_layout_info.strides says.
//
// Returns KVF_ERROR_INVALID_ARGUMENT if a coordinate is out of range.
kvf_status kvf_layout_locate(const struct kvf_layout *layout,
                             uint64_t block,
                             uint64_t layer,
                             uint64_t kv,
                             uint64_t *buffer,
                             uint64_t *offset,
                             struct kvf_error **error);

// Writes the axis string of `layout`, with its extents, into the `capacity` bytes at `text`. As with
// snprintf, it is cut to fit and ends with a NUL, and nothing is written if `text` is NULL or `capacity` is
// 0.
//
// Returns the length of the whole string without its NUL, which is 0 for a NULL layout.
size_t kvf_layout_format(const struct kvf_layout *layout,
                         char *text,
                         size_t capacity);

// Frees `layout`, or ignores NULL. The caches that were made with it stay valid.
void kvf_layout_free(struct kvf_layout *layout);

// Allocates memory, and stores it in `buffer` for the caller to free with kvf_buffer_free. Host memory
// comes zeroed, and device memory does not.
//
// - `context`: needs a GPU for pinned or device memory. The buffer may outlive it.
// - `bytes`: 1 to KVF_MAX_BYTES.
// - `tier`: KVF_TIER_SYSTEM, KVF_TIER_PINNED or KVF_TIER_DEVICE.
// - `options`: NULL for the defaults. KVF_ALLOCATE_SHARED is refused.
//
// It blocks while the driver allocates or pins. Returns KVF_ERROR_OUT_OF_MEMORY if there is no room, and
// KVF_ERROR_NO_GPU if the context lacks the GPU that it needs.
kvf_status kvf_buffer_allocate(const struct kvf_context *context,
                               uint64_t bytes,
                               uint32_t tier,
                               const struct kvf_allocate_options *options,
                               struct kvf_buffer **buffer,
                               struct kvf_error **error);

// Wraps the caller's memory, after finding out what it really is, and stores a handle in `buffer` for the
// caller to free with kvf_buffer_free.
//
// - `context`: needs a GPU to recognise pinned or device memory. The buffer may outlive it.
// - `pointer`, `bytes`: the memory, which stays the caller's. It must stay valid until the buffer is freed
//   and nothing that was made from it remains: no cache, transfer, graph, export, upload or tensor.
// - `options`: NULL for the defaults. Its release callback runs once at that moment, on any thread, and not
//   at all if this call fails.
//
// With KVF_BORROW_REGISTER it blocks while the driver pins the pages. Returns KVF_ERROR_INVALID_ARGUMENT if
// the range is not mapped, leaves its device allocation, or is not of the tier claimed, and
// KVF_ERROR_NO_GPU if that tier or the pinning needs a GPU that the context lacks.
kvf_status kvf_buffer_borrow(const struct kvf_context *context,
                             void *pointer,
                             uint64_t bytes,
                             const struct kvf_borrow_options *options,
                             struct kvf_buffer **buffer,
                             struct kvf_error **error);

// Describes `buffer` in `info`, whose `size` the caller sets. The address there is valid for as long as the
// buffer is.
kvf_status kvf_buffer_describe(const struct kvf_buffer *buffer,
                               struct kvf_buffer_info *info,
                               struct kvf_error **error);

// Frees the handle `buffer`, or ignores NULL. The memory lives on while anything else, such as a cache or a
// transfer, uses it. If nothing does, this call gives it back or runs its release callback, and for device
// memory or memory that the library pinned, it blocks while the driver waits for every stream.
void kvf_buffer_free(struct kvf_buffer *buffer);

// Allocates every buffer of `layout` in one allocation, and stores the result in `cache` for the caller to
// free with kvf_cache_free. Host memory comes zeroed, and device memory does not.
//
// - `context`: needs a GPU for pinned or device memory. The cache may outlive it.
// - `tier`: KVF_TIER_SYSTEM, KVF_TIER_PINNED or KVF_TIER_DEVICE.
// - `options`: NULL for the defaults. With a codec, only the dtype and the geometry of `layout` count.
//
// It blocks while the driver allocates or pins. Returns KVF_ERROR_OUT_OF_MEMORY if there is no room, and
// KVF_ERROR_NO_GPU if the context lacks the GPU that it needs.
kvf_status kvf_cache_allocate(const struct kvf_context *context,
                              const struct kvf_layout *layout,
                              uint32_t tier,
                              const struct kvf_allocate_options *options,
                              struct kvf_cache **cache,
                              struct kvf_error **error);

// Lays `layout` over existing buffers, and stores the result in `cache` for the caller to free with
// kvf_cache_free. It does not block.
//
// - `buffers`, `count`: one handle for each buffer of the layout. The cache keeps their memory alive, so
//   the handles may be freed. If any is read-only, the cache is.
// - `offsets`: for each buffer, the byte at which the layout starts in it, or NULL for 0.
//
// Returns KVF_ERROR_INVALID_ARGUMENT if the count is not the layout's, a buffer is too short, or the
// buffers are neither all in host memory nor all on one GPU.
kvf_status kvf_cache_bind(const struct kvf_layout *layout,
                          const struct kvf_buffer *const *buffers,
                          const uint64_t *offsets,
                          size_t count,
                          struct kvf_cache **cache,
                          struct kvf_error **error);

// Lays `layout` over the caller's memory, after finding out what that really is, and stores the result in
// `cache` for the caller to free with kvf_cache_free. It does not wait for the GPU.
//
// - `context`: needs a GPU to recognise pinned or device memory. The cache may outlive it.
// - `pointers`, `count`: one address for each buffer of the layout. The memory stays the caller's, and must
//   stay valid until the cache is freed and no transfer, graph, export, importer or agent holds it.
// - `bytes_each`: the size of the memory at each address.
// - `options`: NULL for the defaults. Its release callback runs once at that moment, for all the memory, on
//   any thread, and not at all if this call fails. KVF_BORROW_REGISTER is refused.
//
// Returns KVF_ERROR_INVALID_ARGUMENT if the count is not the layout's, if a range is too short, not mapped
// or not of the tier claimed, or if they are neither all in host memory nor all on one GPU.
kvf_status kvf_cache_borrow(const struct kvf_context *context,
                            const struct kvf_layout *layout,
                            void *const *pointers,
                            size_t count,
                            uint64_t bytes_each,
                            const struct kvf_borrow_options *options,
                            struct kvf_cache **cache,
                            struct kvf_error **error);

// Describes `cache` in `info`, whose `size` the caller sets.
kvf_status kvf_cache_describe(const struct kvf_cache *cache,
                              struct kvf_cache_info *info,
                              struct kvf_error **error);

// Stores in `layout` a new handle to the layout of `cache`, for the caller to free with kvf_layout_free.
kvf_status kvf_cache_layout(const struct kvf_cache *cache,
                            struct kvf_layout **layout,
                            struct kvf_error **error);

// Stores in `pointer` the address at which the region at `block`, `layer` and `kv` starts in `cache`. It is
// a device address for device memory, and is valid for as long as the cache is.
//
// Returns KVF_ERROR_INVALID_ARGUMENT if a coordinate is out of range, and KVF_ERROR_UNSUPPORTED for a file,
// a remote cache or a packed pool, whose values have no addresses.
kvf_status kvf_cache_locate(const struct kvf_cache *cache,
                            uint64_t block,
                            uint64_t layer,
                            uint64_t kv,
                            void **pointer,
                            struct kvf_error **error);

// Stores in `bytes` the room that each of `count` `blocks` of `cache` takes, with its headers and rounding.
// That is the raw size unless the cache is packed. No write of those blocks should be under way.
//
// Returns KVF_ERROR_INVALID_ARGUMENT if an id is out of range, and KVF_ERROR_UNSUPPORTED for a file or a
// remote cache.
kvf_status kvf_cache_stored_bytes(const struct kvf_cache *cache,
                                  const int64_t *blocks,
                                  size_t count,
                                  uint64_t *bytes,
                                  struct kvf_error **error);

// Frees the handle `cache`, or ignores NULL. It neither waits for a transfer nor flushes a file: see
// kvf_file_close. The memory lives on while anything else, such as a transfer or an export, uses it. If
// nothing does, this call gives it back or runs its release callback, and for device memory or memory that
// the library pinned, it blocks while the driver waits for every stream.
void kvf_cache_free(struct kvf_cache *cache);

// Says in `info`, whose `size` the caller sets, which route `context` would choose for `copy` at the
// default priority, and why. `order` and `stream` are those that kvf_transfer_submit would get. It moves
// nothing, and does not wait for the GPU.
//
// It checks the copy as a submit does, except for races. Returns KVF_ERROR_UNSUPPORTED if no route, or not
// the one demanded, can serve it.
kvf_status kvf_copy_explain(const struct kvf_context *context,
                            const struct kvf_copy *copy,
                            uint32_t order,
                            void *stream,
                            struct kvf_route_info *info,
                            struct kvf_error **error);

// Checks copies between caches, and starts them as one transfer, which keeps the caches alive until it
// ends.
//
// - `context`: whose GPU, threads and staging do the work.
// - `copies`, `count`: KVF_MAX_COPIES at most. No copy may write what the transfer reads or writes
//   elsewhere. Ids on the device must stay valid until the end, or while a graph replays it; all else is
//   copied.
// - `order`, `stream`: KVF_ORDER_NONE and NULL to start at once, KVF_ORDER_AFTER_STREAM to follow the work
//   now queued on the stream, or KVF_ORDER_ON_STREAM to run on it, like a kernel.
// - `options`: NULL for the defaults.
// - `transfer`: receives a handle, for the caller to free with kvf_transfer_free. If it is NULL, the call
//   blocks until the end, and returns what kvf_transfer_wait would.
//
// Unless `transfer` is NULL, it waits only where a route needs host threads, as for system memory, files
// and remote caches: for their work under KVF_ORDER_ON_STREAM, and for the GPU if the ids are on the
// device. But it may do a small host copy itself, and it compiles a kernel or uploads a cache's addresses
// at their first use.
//
// KVF_OK then means that the transfer has started, and only a wait or a poll says whether it arrived.
// Returns KVF_ERROR_INVALID_ARGUMENT for a bad id, unequal shapes or dtypes, or a race;
// KVF_ERROR_UNSUPPORTED for memory on another GPU, or a route that cannot serve or cannot be captured; and
// KVF_ERROR_BUSY where KVF_TRANSFER_NONBLOCKING forbids a wait.
kvf_status kvf_transfer_submit(const struct kvf_context *context,
                               const struct kvf_copy *copies,
                               size_t count,
                               uint32_t order,
                               void *stream,
                               const struct kvf_transfer_options *options,
                               struct kvf_transfer **transfer,
                               struct kvf_error **error);

// Asks whether `transfer` has ended, without blocking. Stores 0 in `done` while it is in flight, and 1 once
// everything has arrived.
//
// If it has ended otherwise, returns its error as kvf_transfer_wait does, and leaves `done` alone. Returns
// KVF_ERROR_UNSUPPORTED for a transfer that was captured into a graph.
kvf_status kvf_transfer_poll(const struct kvf_transfer *transfer,
                             int *done,
                             struct kvf_error **error);

// Blocks until `transfer` ends, for `timeout_ns` nanoseconds at most, or KVF_FOREVER. Once it has ended, it
// touches the caller's memory no more, and every wait gives the same result.
//
// Returns KVF_OK if everything arrived, or else the status of the first position that did not, such as
// KVF_ERROR_NOT_FOUND or KVF_ERROR_CORRUPT from a file. It is KVF_ERROR_CANCELLED only if nothing else
// failed. kvf_transfer_statuses tells the positions apart.
//
// KVF_ERROR_TIMEOUT is not an end: the memory is still in use. Returns KVF_ERROR_UNSUPPORTED for a transfer
// that was captured into a graph.
kvf_status kvf_transfer_wait(const struct kvf_transfer *transfer,
                             uint64_t timeout_ns,
                             struct kvf_error **error);

// Holds later work on `stream` until `transfer` has arrived. The host does not wait for GPU work. It blocks
// only until host threads have done their part and held stages are let go, for `timeout_ns` nanoseconds at
// most, or KVF_FOREVER.
//
// Returns the failures known by then, so only kvf_transfer_wait says that nothing failed. After
// KVF_ERROR_TIMEOUT the stream is not held. Returns KVF_ERROR_UNSUPPORTED if the stream is being captured
// or the transfer was, and KVF_ERROR_NO_GPU if its context has no GPU.
kvf_status kvf_transfer_wait_stream(const struct kvf_transfer *transfer,
                                    void *stream,
                                    uint64_t timeout_ns,
                                    struct kvf_error **error);

// Stores in `fd` a new eventfd that becomes readable when `transfer` ends, however it does;
// kvf_transfer_poll then says how. It is non-blocking and close-on-exec, and the caller closes it. The call
// does not block.
//
// Each call uses two descriptors: the caller's, and a duplicate that the library closes when the transfer
// ends, or at once if it has. Closing `fd` or freeing the transfer does not close the duplicate sooner. A
// kvf_queue takes one descriptor for any number of transfers.
//
// Returns KVF_ERROR_IO if the process has no two descriptors to spare, and KVF_ERROR_UNSUPPORTED for a
// transfer that was captured into a graph.
kvf_status kvf_transfer_event_fd(const struct kvf_transfer *transfer,
                                 int *fd,
                                 struct kvf_error **error);

// Drops the pieces of `transfer` that have not started, whose positions fail with KVF_ERROR_CANCELLED. It
// does not block, and the rest run on, so wait before reusing the memory. After the end it does nothing.
//
// Returns KVF_ERROR_UNSUPPORTED for a transfer that was captured into a graph.
kvf_status kvf_transfer_cancel(const struct kvf_transfer *transfer,
                               struct kvf_error **error);

// Says which positions of `transfer` arrived, once it has ended. It does not block.
//
// - `copy`: the index of a copy in the submit, or 0 for a fill or a batch.
// - `statuses`, `count`: the caller's array, with exactly one entry for each destination id of that copy,
//   or pair of the batch. Each gets KVF_OK if it arrived or was padding, or else its failure.
//
// Returns KVF_OK whatever the entries say, KVF_ERROR_BUSY if the transfer has not ended, and
// KVF_ERROR_UNSUPPORTED if it was captured into a graph.
kvf_status kvf_transfer_statuses(const struct kvf_transfer *transfer,
                                 size_t copy,
                                 kvf_status *statuses,
                                 size_t count,
                                 struct kvf_error **error);

// Says why one position of `transfer` did not arrive, once it has ended. It does not block.
//
// - `copy`: the index of a copy in the submit, or 0 for a fill or a batch.
// - `position`: an index into the destination ids of that copy, or the pairs of the batch.
// - `reason`: receives NULL if the position arrived, or else an error for the caller to free with
//   kvf_error_free.
//
// Returns KVF_OK in either case, KVF_ERROR_BUSY if the transfer has not ended, and KVF_ERROR_UNSUPPORTED if
// it was captured into a graph.
kvf_status kvf_transfer_reason(const struct kvf_transfer *transfer,
                               size_t copy,
                               size_t position,
                               struct kvf_error **reason,
                               struct kvf_error **error);

// Says in `info`, whose `size` the caller sets, what `transfer` moved and how long it took, once it has ended.
// It does not block.
//
// Returns KVF_OK however the transfer ended, KVF_ERROR_BUSY if it has not, and KVF_ERROR_UNSUPPORTED if it
// was captured into a graph.
kvf_status kvf_transfer_describe(const struct kvf_transfer *transfer,
                                 struct kvf_transfer_info *info,
                                 struct kvf_error **error);

// Frees the handle `transfer`, or ignores NULL. It neither waits nor cancels, except that stages which are
// still held are cancelled. The rest runs on and uses its memory, which kvf_context_drain can wait out.
void kvf_transfer_free(struct kvf_transfer *transfer);

// Lets one stage of a `transfer` go that was submitted with KVF_TRANSFER_HELD. It does not wait for the
// GPU.
//
// - `stage`: the number that some of its copies carry.
// - `order`, `stream`: KVF_ORDER_NONE and NULL to go at once, or KVF_ORDER_AFTER_STREAM to follow the work
//   now queued on the stream.
//
// Returns KVF_ERROR_INVALID_ARGUMENT if there is no such stage or it is not held, KVF_ERROR_UNSUPPORTED if
// the stream is being captured, and the stage's failure if a cancel or a fault has stopped the transfer.
kvf_status kvf_stage_ready(const struct kvf_transfer *transfer,
                           uint32_t stage,
                           uint32_t order,
                           void *stream,
                           struct kvf_error **error);

// Blocks until the copies of `transfer` that carry the number `stage` have ended, for `timeout_ns`
// nanoseconds at most, or KVF_FOREVER. A held stage does not end before it is let go or cancelled.
//
// Returns KVF_OK if they all arrived, or else their first failure. After KVF_ERROR_TIMEOUT their memory is
// still in use. Returns KVF_ERROR_INVALID_ARGUMENT if there is no such stage, and KVF_ERROR_UNSUPPORTED for
// a transfer that was captured into a graph.
kvf_status kvf_stage_wait(const struct kvf_transfer *transfer,
                          uint32_t stage,
                          uint64_t timeout_ns,
                          struct kvf_error **error);

// Holds later work on `stream` until the copies of `transfer` that carry the number `stage` have arrived.
// The host does not wait for GPU work. It blocks only until that stage is let go and host threads have done
// their part of it, for `timeout_ns` nanoseconds at most, or KVF_FOREVER.
//
// Returns the stage's failures known by then, so only kvf_transfer_wait says that nothing failed. After
// KVF_ERROR_TIMEOUT the stream is not held. Returns KVF_ERROR_INVALID_ARGUMENT if there is no such stage,
// KVF_ERROR_UNSUPPORTED if the stream is being captured or the transfer was, and KVF_ERROR_NO_GPU if its
// context has no GPU.
kvf_status kvf_stage_wait_stream(const struct kvf_transfer *transfer,
                                 uint32_t stage,
                                 void *stream,
                                 uint64_t timeout_ns,
                                 struct kvf_error **error);

// Makes an empty queue, and stores it in `queue` for the caller to free with kvf_queue_free.
//
// Returns KVF_ERROR_IO if the process has no descriptor to spare.
kvf_status kvf_queue_create(struct kvf_queue **queue, struct kvf_error **error);

// Stores in `fd` the descriptor of `queue`, which is readable for as long as there is a completion to reap.
// The queue owns it until kvf_queue_free: poll it, but never read, write or close it. It is non-blocking and
// close-on-exec. With edge-triggered polling, reap until fewer come than there is room for.
kvf_status kvf_queue_fd(const struct kvf_queue *queue,
                        int *fd,
                        struct kvf_error **error);

// Has `queue` get one completion when `transfer` ends, however it does, or now if it has. It does not wait.
// The watch stays if the transfer's handle is freed.
//
// - `stage`: NULL for the whole transfer, or the number of the one stage to watch.
// - `token`: any value, which the completion carries. Tokens need not differ.
//
// Returns KVF_ERROR_INVALID_ARGUMENT if there is no such stage, and KVF_ERROR_UNSUPPORTED for a transfer
// that was captured into a graph. After a failure, no completion comes.
kvf_status kvf_queue_watch(const struct kvf_queue *queue,
                           const struct kvf_transfer *transfer,
                           const uint32_t *stage,
                           uint64_t token,
                           struct kvf_error **error);

// Takes the oldest completions out of `queue`. Each goes to exactly one call.
//
// - `completions`, `capacity`: the caller's array, with room for at least one.
// - `timeout_ns`: how many nanoseconds to block while the queue is empty, or KVF_FOREVER. An event loop
//   passes 0.
// - `count`: receives how many were taken.
//
// Returns KVF_OK whatever their statuses are, and also with a count of 0 when the time is up.
kvf_status kvf_queue_reap(const struct kvf_queue *queue,
                          struct kvf_completion *completions,
                          size_t capacity,
                          uint64_t timeout_ns,
                          size_t *count,
                          struct kvf_error **error);

// Frees `queue` and closes its descriptor, or ignores NULL. It does not wait: the transfers that it watches
// run on, and their completions are dropped.
void kvf_queue_free(struct kvf_queue *queue);

// Reads every figure of `context`, and stores them in `snapshot` for the caller to free with
// kvf_snapshot_free. It does not block, nor hold up transfers, so one that ends meanwhile may be in some
// figures and not yet in others. Routes and directions that the context has never taken are left out.
//
// - `name`: any text of 256 bytes at most, which tells this context from others in Prometheus text, or NULL
//   for "".
kvf_status kvf_context_snapshot(const struct kvf_context *context,
                                const char *name,
                                struct kvf_snapshot **snapshot,
                                struct kvf_error **error);

// Copies as many figures of `snapshot` as fit into the caller's array `samples`, which has room for
// `capacity`, and stores in `count` how many it has in all. So a capacity of 0 asks for the count. The
// buckets of a histogram come in order, and are followed by the sum of its times.
kvf_status kvf_snapshot_list(const struct kvf_snapshot *snapshot,
                             struct kvf_sample *samples,
                             size_t capacity,
                             size_t *count,
                             struct kvf_error **error);

// Renders snapshots as one page of Prometheus's text format, version 0.0.4. The same snapshots always give
// the same text.
//
// - `snapshots`, `count`: one for each context. The name of each is its label "context".
// - `text`, `capacity`: the caller's buffer, which gets as much as fits, with a NUL. A capacity of 0 asks for
//   the length.
// - `length`: receives the length of the whole text, without its NUL. The text was cut unless that is less
//   than the capacity.
//
// Returns KVF_ERROR_INVALID_ARGUMENT if two snapshots have the same name.
kvf_status kvf_snapshot_render(const struct kvf_snapshot *const *snapshots,
                               size_t count,
                               char *text,
                               size_t capacity,
                               size_t *length,
                               struct kvf_error **error);

// Frees `snapshot`, or ignores NULL.
void kvf_snapshot_free(struct kvf_snapshot *snapshot);

// Starts a transfer on `context` that fills `blocks`, or their ranges, with a pattern. It keeps their cache
// alive until it ends.
//
// - `pattern`, `value`: a KVF_PATTERN_*, and the byte or seed that it takes.
// - `order`, `stream`: a KVF_ORDER_* and its stream, which is NULL for KVF_ORDER_NONE.
// - `options`: NULL for the defaults.
// - `transfer`: receives a handle, for the caller to free with kvf_transfer_free. If it is NULL, the call
//   blocks until the end, and returns what kvf_transfer_wait would.
//
// It blocks and fails as kvf_transfer_submit does. Returns KVF_ERROR_UNSUPPORTED for a remote cache.
kvf_status kvf_blocks_fill(const struct kvf_context *context,
                           const struct kvf_side *blocks,
                           uint32_t pattern,
                           uint64_t value,
                           uint32_t order,
                           void *stream,
                           const struct kvf_transfer_options *options,
                           struct kvf_transfer **transfer,
                           struct kvf_error **error);

// Checks `blocks` against a pattern, on `context`, and blocks until it has the result.
//
// - `blocks`: block ids, not slots, and no range of tokens.
// - `pattern`, `value`: the KVF_PATTERN_* and the byte or seed that kvf_blocks_fill was given.
// - `order`, `stream`: a KVF_ORDER_* and its stream, which is NULL for KVF_ORDER_NONE.
// - `options`: NULL for the defaults. Its interrupt callback runs on this thread, during this call.
//
// Returns KVF_ERROR_CORRUPT with the first wrong coordinate, KVF_ERROR_NOT_FOUND for a block that a file
// does not hold, KVF_ERROR_CANCELLED if it was interrupted, and KVF_ERROR_UNSUPPORTED if the stream is
// being captured.
kvf_status kvf_blocks_verify(const struct kvf_context *context,
                             const struct kvf_side *blocks,
                             uint32_t pattern,
                             uint64_t value,
                             uint32_t order,
                             void *stream,
                             const struct kvf_scan_options *options,
                             struct kvf_error **error);

// Sums each of `blocks`, whole or in its ranges, on `context`, and blocks until it has the result. A
// checksum is the same in every layout, tier and block id.
//
// - `blocks`: block ids, not slots, and no range of tokens.
// - `order`, `stream`: a KVF_ORDER_* and its stream, which is NULL for KVF_ORDER_NONE.
// - `options`: NULL for the defaults. Its interrupt callback runs on this thread, during this call.
// - `checksums`: the caller's array, with room for one value for each id.
//
// Returns KVF_ERROR_NOT_FOUND or KVF_ERROR_CORRUPT for a block that a file does not hold or that is
// damaged, KVF_ERROR_CANCELLED if it was interrupted, and KVF_ERROR_UNSUPPORTED if the stream is being
// captured.
kvf_status kvf_blocks_checksum(const struct kvf_context *context,
                               const struct kvf_side *blocks,
                               uint32_t order,
                               void *stream,
                               const struct kvf_scan_options *options,
                               uint64_t *checksums,
                               struct kvf_error **error);

// Starts a transfer on `context` that copies `bytes` from `src` to `dst`, in system, pinned or device
// memory. Both stay the caller's, and must stay valid until it ends. Zero bytes succeeds without touching
// the driver, even with NULL memory or a NULL stream.
//
// - `kind`: the KVF_KIND_* that the two pointers must agree with.
// - `order`, `stream`: a KVF_ORDER_* and its stream, which is NULL for KVF_ORDER_NONE.
// - `options`: NULL for the defaults.
// - `transfer`: receives a handle, for the caller to free with kvf_transfer_free. If it is NULL, the call
//   blocks until the end, and returns what kvf_transfer_wait would.
//
// Unless `transfer` is NULL, it waits only for work that needs host threads, as system memory does, under
// KVF_ORDER_ON_STREAM. Returns KVF_ERROR_INVALID_ARGUMENT for overlap, a wrong direction, or a range that
// is not mapped or leaves its device allocation.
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

// Starts a transfer on `context` that sets `bytes` at `dst` to `value`, in system, pinned or device memory.
// That stays the caller's, and must stay valid until it ends. Zero bytes succeeds without touching the
// driver, even with NULL memory or a NULL stream.
//
// - `order`, `stream`: a KVF_ORDER_* and its stream, which is NULL for KVF_ORDER_NONE.
// - `options`: NULL for the defaults.
// - `transfer`: receives a handle, for the caller to free with kvf_transfer_free. If it is NULL, the call
//   blocks until the end, and returns what kvf_transfer_wait would.
//
// Unless `transfer` is NULL, it waits only for work that needs host threads, as system memory does, under
// KVF_ORDER_ON_STREAM. Returns KVF_ERROR_INVALID_ARGUMENT for a range that is not mapped or leaves its
// device allocation.
kvf_status kvf_bytes_memset(const struct kvf_context *context,
                            void *dst,
                            uint8_t value,
                            uint64_t bytes,
                            uint32_t order,
                            void *stream,
                            const struct kvf_transfer_options *options,
                            struct kvf_transfer **transfer,
                            struct kvf_error **error);

// Starts a transfer on `context` that copies `bytes` between buffers of any tiers, and keeps them alive
// until it ends. Zero bytes succeeds without touching the driver, even with NULL buffers or a NULL stream.
//
// - `src`, `src_offset`: the buffer to read, and the first byte in it.
// - `dst`, `dst_offset`: the buffer to write, and the first byte in it.
// - `order`, `stream`: a KVF_ORDER_* and its stream, which is NULL for KVF_ORDER_NONE.
// - `options`: NULL for the defaults.
// - `transfer`: receives a handle, for the caller to free with kvf_transfer_free. If it is NULL, the call
//   blocks until the end, and returns what kvf_transfer_wait would.
//
// Unless `transfer` is NULL, it waits only for work that needs host threads, as system memory does, under
// KVF_ORDER_ON_STREAM. Returns KVF_ERROR_INVALID_ARGUMENT for overlap, a range that leaves its buffer, or a
// read-only destination, and KVF_ERROR_UNSUPPORTED for a buffer on another GPU.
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

// Starts a transfer on `context` that sets `bytes` of a buffer of any tier to `value`, and keeps it alive
// until it ends. Zero bytes succeeds without touching the driver, even with a NULL buffer or stream.
//
// - `dst`, `dst_offset`: the buffer to write, and the first byte in it.
// - `order`, `stream`: a KVF_ORDER_* and its stream, which is NULL for KVF_ORDER_NONE.
// - `options`: NULL for the defaults.
// - `transfer`: receives a handle, for the caller to free with kvf_transfer_free. If it is NULL, the call
//   blocks until the end, and returns what kvf_transfer_wait would.
//
// Unless `transfer` is NULL, it waits only for work that needs host threads, as system memory does, under
// KVF_ORDER_ON_STREAM. Returns KVF_ERROR_INVALID_ARGUMENT for a range that leaves the buffer or a read-only
// buffer, and KVF_ERROR_UNSUPPORTED for a buffer on another GPU.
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

// Queues many copies between raw pointers as one transfer of `context`. They run in any order. A batch of
// no bytes succeeds without touching the driver, even with a NULL stream.
//
// - `batch`: the pairs. Their memory, and tables on the device, stay the caller's and must stay valid until
//   the transfer ends. No destination may overlap another destination or a source.
// - `order`, `stream`: KVF_ORDER_ON_STREAM, and the stream to run on.
// - `options`: NULL for the defaults.
// - `transfer`: receives a handle, for the caller to free with kvf_transfer_free. If it is NULL, the call
//   blocks until the end, and returns what kvf_transfer_wait would.
//
// Unless `transfer` is NULL, the call waits only where the driver does, for a pair in system memory;
// KVF_TRANSFER_NONBLOCKING turns that into KVF_ERROR_BUSY. Pairs in host arrays are checked as
// kvf_bytes_copy checks them, and for overlap. Returns KVF_ERROR_UNSUPPORTED for another order, or a mode
// that cannot serve the batch.
kvf_status kvf_batch_copy(const struct kvf_context *context,
                          const struct kvf_batch *batch,
                          uint32_t order,
                          void *stream,
                          const struct kvf_transfer_options *options,
                          struct kvf_transfer **transfer,
                          struct kvf_error **error);

// Queues one kernel, as a transfer of `context`, that converts blocks from one form to another. It
// allocates no GPU or pinned memory. A geometry with an extent of 0 succeeds without touching the driver,
// even with NULL tables or a NULL stream.
//
// - `permute`: the two tables, which the kernel reads in stream order, so their entries are not checked.
//   They and the blocks stay the caller's, and must stay valid until the transfer ends. No destination may
//   overlap another, or a source.
// - `order`, `stream`: KVF_ORDER_ON_STREAM, and the stream to run on.
// - `options`: NULL for the defaults.
// - `transfer`: receives a handle, for the caller to free with kvf_transfer_free. If it is NULL, the call
//   blocks until the end, and returns what kvf_transfer_wait would.
//
// Unless `transfer` is NULL, it blocks only to compile the kernel, at its first use. Returns
// KVF_ERROR_INVALID_ARGUMENT if the GPU cannot read a table, and KVF_ERROR_UNSUPPORTED for another order.
kvf_status kvf_blocks_permute(const struct kvf_context *context,
                              const struct kvf_permute *permute,
                              uint32_t order,
                              void *stream,
                              const struct kvf_transfer_options *options,
                              struct kvf_transfer **transfer,
                              struct kvf_error **error);

// Stores in `rounded` the least multiple of 16, the kernels' widest access, that is not below `bytes`.
//
// Returns KVF_ERROR_INVALID_ARGUMENT if that overflows.
kvf_status kvf_bytes_round_up(uint64_t bytes,
                              uint64_t *rounded,
                              struct kvf_error **error);

// Creates a block file at `path`, which only its owner may read, and blocks until all its space is reserved
// and its header is on the disk. The file gets its name last, so a failure or a crash leaves what was at
// `path` before, or else the whole new file.
//
// - `layout`: gives the dtype and the geometry. Its order of axes does not matter.
// - `options`: NULL for the defaults.
// - `file`: receives a cache, which is the file's one writer. The caller frees it with kvf_cache_free,
//   which does not flush: call kvf_file_close first.
//
// Returns KVF_ERROR_INVALID_ARGUMENT, with the errno EEXIST, if the file exists and KVF_FILE_OVERWRITE is
// not set; KVF_ERROR_BUSY if the file to replace has a writer; KVF_ERROR_NOT_FOUND if the folder is missing;
// and KVF_ERROR_IO if there is no space or no permission.
kvf_status kvf_file_create(const char *path,
                           const struct kvf_layout *layout,
                           const struct kvf_file_create_options *options,
                           struct kvf_cache **file,
                           struct kvf_error **error);

// Opens the block file at `path`, and blocks while it reads the header.
//
// - `options`: NULL to open it for writing, under any identity.
// - `file`: receives a cache. The caller frees it with kvf_cache_free, which does not flush: call
//   kvf_file_close first.
//
// Returns KVF_ERROR_NOT_FOUND if there is no file, KVF_ERROR_BUSY at once to a second writer,
// KVF_ERROR_INVALID_ARGUMENT for another identity, KVF_ERROR_CORRUPT if it is damaged or no block file, and
// KVF_ERROR_UNSUPPORTED if it needs a later library.
kvf_status kvf_file_open(const char *path,
                         const struct kvf_file_open_options *options,
                         struct kvf_cache **file,
                         struct kvf_error **error);

// Makes a cache in the caller's own file: plain bytes, with no header, tags or verification. It reads and
// writes nothing.
//
// - `fd`: a regular file or block device, opened with O_RDWR, or O_RDONLY for a read-only cache. It is
//   duplicated, so the caller may close it at once. Its position, flags and locks are left alone: the
//   duplicate stays open for as long as closing it would drop a lock of fcntl or lockf.
// - `offset`: the byte of the file at which the layout starts.
// - `layout`: where each element lies. It must have one buffer.
// - `file`: receives the cache. The caller frees it with kvf_cache_free, which does not flush.
//
// Returns KVF_ERROR_INVALID_ARGUMENT if the file is too short, or was opened with O_WRONLY, O_APPEND or
// O_PATH.
kvf_status kvf_file_from_descriptor(int fd,
                                    uint64_t offset,
                                    const struct kvf_layout *layout,
                                    struct kvf_cache **file,
                                    struct kvf_error **error);

// Describes `file` in `info`, whose `size` the caller sets. The handle owns the identity there. It does not
// touch the disk.
//
// Returns KVF_ERROR_INVALID_ARGUMENT for a cache that is not a file.
kvf_status kvf_file_describe(const struct kvf_cache *file,
                             struct kvf_file_info *info,
                             struct kvf_error **error);

// Says what `count` blocks of `file` hold, from `first_block` on, in the caller's array `entries`. It
// blocks while it reads the file's table, and reads no payload.
//
// A damaged block is an entry, not a failure. Returns KVF_ERROR_INVALID_ARGUMENT if the blocks are out of
// range or the file is closed, and KVF_ERROR_UNSUPPORTED for a cache from kvf_file_from_descriptor.
kvf_status kvf_file_list(const struct kvf_cache *file,
                         uint64_t first_block,
                         struct kvf_block_entry *entries,
                         size_t count,
                         struct kvf_error **error);

// Empties the blocks of `file` whose `count` ids are in `blocks`. Their bytes stay on the disk until they
// are overwritten. It blocks while it writes the file's table, and does not flush.
//
// Returns KVF_ERROR_INVALID_ARGUMENT if an id is out of range or the file is read-only or closed, and
// KVF_ERROR_UNSUPPORTED for a cache from kvf_file_from_descriptor. After KVF_ERROR_IO, some of the blocks
// may be empty.
kvf_status kvf_file_discard(const struct kvf_cache *file,
                            const int64_t *blocks,
                            size_t count,
                            struct kvf_error **error);

// Blocks until every write and discard of `file` that has ended would last through a power cut. It does not
// wait for transfers in flight.
//
// Returns KVF_ERROR_IO if the disk fails, after which every flush of the handle fails, and
// KVF_ERROR_INVALID_ARGUMENT if the file is closed.
kvf_status kvf_file_flush(const struct kvf_cache *file,
                          struct kvf_error **error);

// Starts a kvf_file_flush of `file` on a thread of `context`, as a transfer of one position and no bytes. It
// covers the writes that have ended when it starts. To cover one in flight, name that in `options` as the
// transfer to start after.
//
// `order`, `stream` and `transfer` are as in kvf_transfer_submit: the caller frees the handle, and NULL means
// a wait. Under KVF_ORDER_ON_STREAM the call returns when the flush is done.
//
// Returns KVF_ERROR_INVALID_ARGUMENT if the file is closed. The transfer ends with KVF_ERROR_IO if the disk
// fails. A close waits for it, as for any transfer.
kvf_status kvf_file_start_flush(const struct kvf_context *context,
                                const struct kvf_cache *file,
                                uint32_t order,
                                void *stream,
                                const struct kvf_transfer_options *options,
                                struct kvf_transfer **transfer,
                                struct kvf_error **error);

// Makes `file` refuse new transfers, blocks until those in flight end, flushes, and lets another handle
// write. The handle must still be freed with kvf_cache_free.
//
// - `timeout_ns`: how many nanoseconds to wait for the transfers, or KVF_FOREVER. It does not limit the
//   flush.
//
// After KVF_ERROR_TIMEOUT, call it again. Otherwise it returns the result of the flush, which later calls
// repeat.
kvf_status kvf_file_close(const struct kvf_cache *file,
                          uint64_t timeout_ns,
                          struct kvf_error **error);

// Reads the headers of a checkpoint, blocking while it does, and stores the result in `checkpoint` for the
// caller to free with kvf_checkpoint_free. No file stays open.
//
// - `path`: a .safetensors file, a .json index that names shards, or a model's folder.
//
// Returns KVF_ERROR_NOT_FOUND if the path or a shard is missing, KVF_ERROR_CORRUPT if a file is truncated,
// malformed or not safetensors, and KVF_ERROR_INVALID_ARGUMENT if a folder holds several models. After a
// success, see kvf_checkpoint_warning.
kvf_status kvf_checkpoint_open(const char *path,
                               struct kvf_checkpoint **checkpoint,
                               struct kvf_error **error);

// Does what kvf_checkpoint_open does, for a list of files or for a variant, and stores the result in
// `checkpoint` for the caller to free with kvf_checkpoint_free.
//
// - `paths`, `path_count`: one path of any kind that kvf_checkpoint_open takes, or up to KVF_MAX_SHARDS
//   safetensors files. Their order becomes that of the tensors, and no name may be in two of them.
// - `options`: NULL for the defaults.
//
// Fails as kvf_checkpoint_open does. It also returns KVF_ERROR_NOT_FOUND if the folder lacks the variant, and
// KVF_ERROR_INVALID_ARGUMENT for no paths, or for a variant of anything but a folder.
kvf_status kvf_checkpoint_open_with(const char *const *paths,
                                    size_t path_count,
                                    const struct kvf_checkpoint_options *options,
                                    struct kvf_checkpoint **checkpoint,
                                    struct kvf_error **error);

// Returns a line on what the open of `checkpoint` passed over or found amiss, such as a stale index. `index`
// counts from 0, and the result is NULL past the last line, or for a NULL checkpoint. The checkpoint owns the
// string. The library prints and logs none of them.
const char *kvf_checkpoint_warning(const struct kvf_checkpoint *checkpoint,
                                   size_t index);

// Returns how many tensors `checkpoint` has, or 0 for NULL.
size_t kvf_checkpoint_count(const struct kvf_checkpoint *checkpoint);

// Describes tensor number `index` of `checkpoint` in `info`, whose `size` the caller sets. Tensors count
// from 0, in the order of the files and of the bytes in them. The checkpoint owns what `info` points to.
//
// Returns KVF_ERROR_INVALID_ARGUMENT unless the index is below kvf_checkpoint_count.
kvf_status kvf_checkpoint_describe(const struct kvf_checkpoint *checkpoint,
                                   size_t index,
                                   struct kvf_tensor_info *info,
                                   struct kvf_error **error);

// Stores in `index` the number of the tensor of `checkpoint` that is called `name`. That has `name_length`
// bytes, or with 0 ends with a NUL.
//
// Returns KVF_ERROR_NOT_FOUND if there is none.
kvf_status kvf_checkpoint_find(const struct kvf_checkpoint *checkpoint,
                               const char *name,
                               size_t name_length,
                               size_t *index,
                               struct kvf_error **error);

// Returns how many pairs of metadata `checkpoint` has, or 0 for NULL.
size_t kvf_checkpoint_metadata_count(const struct kvf_checkpoint *checkpoint);

// Stores in `key` and `value` pair number `index` of the "__metadata__" of `checkpoint`, which owns the
// strings. Pairs count from 0, in order of key. Where shards disagree, the first one's value stands.
//
// Returns KVF_ERROR_INVALID_ARGUMENT unless the index is below kvf_checkpoint_metadata_count.
kvf_status kvf_checkpoint_metadata(const struct kvf_checkpoint *checkpoint,
                                   size_t index,
                                   struct kvf_text *key,
                                   struct kvf_text *value,
                                   struct kvf_error **error);

// Frees `checkpoint`, or ignores NULL. The names, shapes and metadata that it lent must not be used
// afterwards. Its uploads and their tensors stay valid.
void kvf_checkpoint_free(struct kvf_checkpoint *checkpoint);

// Checks `entry` and adds it to `upload`, which keeps the entry's buffer alive. It reads no file and writes
// no memory. A refused entry leaves the batch as it was.
//
// Returns KVF_ERROR_NOT_FOUND if the checkpoint has no such tensor or scale, and KVF_ERROR_INVALID_ARGUMENT
// if the view, ranges, steps, shard, cast, scale or destination do not fit it, the result name is taken, or
// the batch was loaded before.
kvf_status kvf_upload_enqueue(const struct kvf_upload *upload,
                              const struct kvf_upload_entry *entry,
                              struct kvf_error **error);

// Adds every tensor of the checkpoint to `upload`, whole and under its own name, or none if one is refused.
// The library will allocate their memory. It reads no file.
//
// - `dtype`: the KVF_DTYPE_* to cast to, or 0 to load as stored.
// - `flags`: 0, or with a dtype KVF_ENTRY_FLOATS_ONLY or KVF_ENTRY_KEEP_SCALES.
//
// Returns KVF_ERROR_INVALID_ARGUMENT if a tensor cannot be cast, a name is taken, or the batch was loaded
// before.
kvf_status kvf_upload_enqueue_all(const struct kvf_upload *upload,
                                  uint32_t dtype,
                                  uint32_t flags,
                                  struct kvf_error **error);

// Starts to read the entries of `upload`, in place of kvf_upload_finish, and does not wait for them.
//
// - `options`: NULL for the defaults.
// - `tensor_stream`: receives the stream, for the caller to free with kvf_tensor_stream_free. The upload
//   must still be freed, which may be done at once.
//
// Returns KVF_ERROR_INVALID_ARGUMENT if an entry has a buffer or the batch was loaded before. Refused
// arguments leave the batch as it was. Any other failure uses it up, such as KVF_ERROR_OUT_OF_MEMORY if the
// first tensors do not fit.
kvf_status kvf_upload_stream(const struct kvf_upload *upload,
                             const struct kvf_tensor_stream_options *options,
                             struct kvf_tensor_stream **tensor_stream,
                             struct kvf_error **error);

// Blocks until the next tensor of `tensor_stream` has arrived, for `timeout_ns` nanoseconds at most, or
// KVF_FOREVER. By default they come in the order of the files and of the bytes in them. Threads take
// turns in this call. Where it frees device or pinned memory, as after the last tensor, the driver waits for
// every stream, whatever the timeout.
//
// - `streams`, `stream_count`: the CUDA streams whose queued work may still use earlier tensors. The memory
//   of those that were freed before this call is written again only after that work. NULL and 0 if there
//   are none.
// - `tensors`: receives a set of that one tensor, for the caller to free with kvf_tensors_free, or NULL
//   after the last. It is valid for as long as it is kept, and keeping it never stalls the stream.
//
// Returns KVF_ERROR_TIMEOUT if it has not arrived yet, after which the stream goes on. It fails as
// kvf_upload_finish does if memory runs out or a file cannot be read, and then reads no more and repeats
// the error. The tensors that it gave stay valid.
kvf_status kvf_tensor_stream_next(const struct kvf_tensor_stream *tensor_stream,
                                  void *const *streams,
                                  size_t stream_count,
                                  uint64_t timeout_ns,
                                  struct kvf_tensors **tensors,
                                  struct kvf_error **error);

// Stops the reads of `tensor_stream`, waits for those that have begun, and frees it, or ignores NULL. The
// tensors that it gave stay valid. For device or pinned memory, it blocks while the driver waits for every
// stream.
void kvf_tensor_stream_free(struct kvf_tensor_stream *tensor_stream);

// Returns how many `tensors` there are, or 0 for NULL.
size_t kvf_tensors_count(const struct kvf_tensors *tensors);

// Describes number `index` of `tensors` in `info`, whose `size` the caller sets. They count from 0, in the
// order that they were enqueued. What `info` points to is valid until kvf_tensors_free.
//
// Returns KVF_ERROR_INVALID_ARGUMENT unless the index is below kvf_tensors_count.
kvf_status kvf_tensors_describe(const struct kvf_tensors *tensors,
                                size_t index,
                                struct kvf_tensor_info *info,
                                struct kvf_error **error);

// Stores in `index` the number of the one of `tensors` whose result name is `name`. That has `name_length`
// bytes, or with 0 ends with a NUL.
//
// Returns KVF_ERROR_NOT_FOUND if there is none.
kvf_status kvf_tensors_find(const struct kvf_tensors *tensors,
                            const char *name,
                            size_t name_length,
                            size_t *index,
                            struct kvf_error **error);

// Gives the memory that holds number `index` of `tensors`, which other tensors may share.
//
// - `buffer`: receives a new handle, for the caller to free with kvf_buffer_free. It keeps the memory alive
//   after kvf_tensors_free.
// - `offset`: receives the bytes from the start of the buffer to the tensor's first element.
//
// Returns KVF_ERROR_INVALID_ARGUMENT unless the index is below kvf_tensors_count.
kvf_status kvf_tensors_buffer(const struct kvf_tensors *tensors,
                              size_t index,
                              struct kvf_buffer **buffer,
                              uint64_t *offset,
                              struct kvf_error **error);

// Copies number `index` of `tensors`, with its strides, into new memory of the KVF_TIER_* `tier`, and blocks
// until that is done.
//
// - `context`: allocates and copies.
// - `order`, `stream`: KVF_ORDER_NONE and NULL to start at once, or the stream whose queued work goes first.
// - `copy`: receives a set of that one tensor, for the caller to free with kvf_tensors_free.
//
// Returns KVF_ERROR_OUT_OF_MEMORY if it does not fit.
kvf_status kvf_tensors_copy(const struct kvf_context *context,
                            const struct kvf_tensors *tensors,
                            size_t index,
                            uint32_t tier,
                            uint32_t order,
                            void *stream,
                            struct kvf_tensors **copy,
                            struct kvf_error **error);

// Describes number `index` of `tensors` for DLPack, without a copy. Pinned memory is described as the
// CPU's. F4 with an even last extent is described as pairs, as PyTorch takes it.
//
// - `flags`: 0, or KVF_DLPACK_LEGACY for a DLManagedTensor.
// - `managed`: receives a new DLManagedTensorVersioned, which keeps the memory alive until the caller or
//   its consumer calls the deleter, once and on any thread. That may block as kvf_buffer_free does.
//
// Returns KVF_ERROR_UNSUPPORTED if DLPack cannot describe the tensor, as with strides that are not whole
// elements.
kvf_status kvf_tensors_export_dlpack(const struct kvf_tensors *tensors,
                                     size_t index,
                                     uint32_t flags,
                                     void **managed,
                                     struct kvf_error **error);

// Frees `tensors`, or ignores NULL, and with them the memory that the upload allocated, except what a
// buffer or a DLPack tensor still holds. For device or pinned memory, it blocks while the driver waits for
// every stream, unless the memory goes back to a kvf_tensor_stream that is still reading.
void kvf_tensors_free(struct kvf_tensors *tensors);

// Makes an empty batch of tensors to load from `checkpoint`, with the GPU, threads and staging of
// `context`, and keeps both alive. Stores it in `upload` for the caller to free with kvf_upload_free. It
// reads nothing.
kvf_status kvf_upload_create(const struct kvf_context *context,
                             const struct kvf_checkpoint *checkpoint,
                             struct kvf_upload **upload,
                             struct kvf_error **error);

// Loads the batch of `upload`, once, and blocks until every byte has arrived or nothing more will be
// written.
//
// - `order`, `stream`: KVF_ORDER_NONE and NULL to start at once. With KVF_ORDER_AFTER_STREAM or
//   KVF_ORDER_ON_STREAM, the first write follows the work now queued on the stream.
// - `options`: NULL for the defaults. Its progress callback runs on this thread, during this call.
// - `tensors`: receives the results, for the caller to free with kvf_tensors_free. The upload must still be
//   freed.
//
// Returns KVF_ERROR_INVALID_ARGUMENT if destinations overlap or the batch was loaded before,
// KVF_ERROR_OUT_OF_MEMORY if the tensors do not fit, KVF_ERROR_CANCELLED after a cancel, KVF_ERROR_IO or
// KVF_ERROR_NOT_FOUND if a file cannot be read, and KVF_ERROR_CORRUPT if one has changed since it was
// opened. After a failure, what it allocated is freed and the caller's buffers hold undefined bytes.
kvf_status kvf_upload_finish(const struct kvf_upload *upload,
                             uint32_t order,
                             void *stream,
                             const struct kvf_upload_options *options,
                             struct kvf_tensors **tensors,
                             struct kvf_error **error);

// Makes the kvf_upload_finish of `upload`, running now on another thread or called later, stop soon with
// KVF_ERROR_CANCELLED. It does not block: the writes have stopped only when that call returns. A stream that
// kvf_upload_stream has started goes on until it is freed.
kvf_status kvf_upload_cancel(const struct kvf_upload *upload,
                             struct kvf_error **error);

// Frees `upload`, or ignores NULL. The tensors that it gave stay valid. If it is the last to hold its
// context or an entry's buffer, it blocks as kvf_context_free or kvf_buffer_free does.
void kvf_upload_free(struct kvf_upload *upload);

// Describes `cache` for another process, without waiting for any, and stores the descriptor in `exported`
// for the caller to free with kvf_export_free. Send kvf_export_bytes and kvf_export_fds.
//
// - `agent`: NULL for a process on this machine. The cache must then lie in device memory or a shared pool,
//   which is kept until every importer lets go. With an agent the process may be anywhere, any memory
//   serves, and the agent keeps that memory until it ends.
// - `access`: a KVF_ACCESS_*. A read-only cache cannot be exported as writable.
//
// Returns KVF_ERROR_UNSUPPORTED for a file or a remote cache, and with no agent for memory that cannot be
// shared.
kvf_status kvf_cache_export(const struct kvf_cache *cache,
                            const struct kvf_agent *agent,
                            uint32_t access,
                            struct kvf_export **exported,
                            struct kvf_error **error);

// Returns the bytes of `exported` to send, and stores their number in `count` unless that is NULL. The
// export owns them. A NULL export gives NULL and 0.
const void *kvf_export_bytes(const struct kvf_export *exported,
                             size_t *count);

// Returns the file descriptors of `exported` to send with its bytes, in order, and stores their number in
// `count` unless that is NULL. The export owns the array, and closes them when it is freed. A NULL export,
// or one through an agent, gives NULL and 0.
const int *kvf_export_fds(const struct kvf_export *exported,
                          size_t *count);

// Frees `exported` and closes its file descriptors, or ignores NULL. What was sent can still be imported.
// If it is the last to hold a cache in device memory, it may block as kvf_cache_free does.
void kvf_export_free(struct kvf_export *exported);

// Opens the cache that another process exported, and stores it in `cache` for the caller to free with
// kvf_cache_free.
//
// - `context`: needs the exporter's GPU for device memory. If it has a GPU, a shared pool is pinned.
// - `agent`: needed if the export used one, and kept alive by the cache. Otherwise it may be NULL.
// - `bytes`, `byte_count`: what kvf_export_bytes gave.
// - `fds`, `fd_count`: this process's copies of kvf_export_fds, in order. They stay the caller's, and may
//   be closed at once.
//
// It blocks while the memory is mapped and pinned, or until the peer's agent answers, for this agent's
// timeout at most. Returns KVF_ERROR_CORRUPT if the bytes were cut or changed, KVF_ERROR_UNSUPPORTED if
// they need a later library, and KVF_ERROR_REMOTE if the exporter of device memory has exited, or the peer
// has restarted or does not answer.
kvf_status kvf_cache_import(const struct kvf_context *context,
                            const struct kvf_agent *agent,
                            const void *bytes,
                            size_t byte_count,
                            const int *fds,
                            size_t fd_count,
                            struct kvf_cache **cache,
                            struct kvf_error **error);

// Sends a message to the agent that exported `cache`, which gets it from kvf_agent_receive. The call does
// not wait, and nothing acknowledges the message.
//
// - `after`: NULL to send at once, or a transfer at whose end to send, however it ends. The notification
//   says whether everything arrived. A failure to send it then is not reported.
// - `message`, `count`: any bytes, KVF_MAX_MESSAGE_BYTES at most. They are copied.
//
// Returns KVF_ERROR_INVALID_ARGUMENT unless the cache was imported through an agent, and KVF_ERROR_REMOTE
// if a message cannot be sent at once.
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

// Makes an event on the GPU of `context`, and stores it in `event` for the caller to free with
// kvf_event_free, once no other process uses it. It does not wait for the GPU.
//
// Returns KVF_ERROR_NO_GPU if the context has none.
kvf_status kvf_event_create(const struct kvf_context *context,
                            struct kvf_event **event,
                            struct kvf_error **error);

// Returns the descriptor of `event`, for another process's kvf_event_import, and stores its size in `count`
// unless that is NULL. The event owns the bytes. A NULL event gives NULL and 0.
const void *kvf_event_bytes(const struct kvf_event *event,
                            size_t *count);

// Opens, on the GPU of `context`, an event that another process on this machine made and still has. Stores
// it in `event` for the caller to free with kvf_event_free. It does not wait for the GPU.
//
// - `bytes`, `count`: what kvf_event_bytes gave there.
//
// Returns KVF_ERROR_CORRUPT if the bytes were cut or changed, KVF_ERROR_NO_GPU if the context has no GPU,
// and KVF_ERROR_CUDA if the driver cannot open the event.
kvf_status kvf_event_import(const struct kvf_context *context,
                            const void *bytes,
                            size_t count,
                            struct kvf_event **event,
                            struct kvf_error **error);

// Makes `event` mark the work now queued on `stream`, replacing any earlier mark. It does not block.
//
// Returns KVF_ERROR_UNSUPPORTED if the stream is being captured.
kvf_status kvf_event_record(const struct kvf_event *event,
                            void *stream,
                            struct kvf_error **error);

// Holds later work on `stream` until the work that `event` marks is done. That is the latest
// kvf_event_record that any process has called by now. The host does not block.
//
// Returns KVF_ERROR_UNSUPPORTED if the stream is being captured.
kvf_status kvf_event_wait_stream(const struct kvf_event *event,
                                 void *stream,
                                 struct kvf_error **error);

// Frees `event`, or ignores NULL. It does not block, and waits that are queued still finish. The process
// that made an event must keep it for as long as others use it.
void kvf_event_free(struct kvf_event *event);

// Opens the store in `folder`, or makes one if that is new or empty. It blocks while it reads the index, or
// while another process does.
//
// - `context`: logs the store's warnings, and is the default of its bindings. It may be freed first.
// - `memory_bytes`, `disk_bytes`: the budget of each tier, or 0 to turn it off, or KVF_KEEP_BUDGET. Smaller
//   budgets than before keep the most useful keys. While other processes have the store open, theirs stand,
//   and kvf_store_warning says so.
// - `options`: NULL for the defaults.
// - `store`: receives a handle, for the caller to free with kvf_store_free.
//
// Returns KVF_ERROR_NOT_FOUND if there is no store and both budgets are KVF_KEEP_BUDGET; KVF_ERROR_CORRUPT if
// its index is damaged and KVF_STORE_REPAIR is not set; KVF_ERROR_BUSY if another process is stuck in opening
// it; and KVF_ERROR_UNSUPPORTED if others have it open and this process cannot share their memory.
kvf_status kvf_store_open(const struct kvf_context *context,
                          const char *folder,
                          uint64_t memory_bytes,
                          uint64_t disk_bytes,
                          const struct kvf_store_options *options,
                          struct kvf_store **store,
                          struct kvf_error **error);

// Returns a line on what the open of `store` did otherwise than it was asked, or had to drop. `index` counts
// from 0, and the result is NULL past the last line, or for a NULL store. The handle owns the string, which
// lives until kvf_store_free. The context has logged the same lines.
const char *kvf_store_warning(const struct kvf_store *store,
                              size_t index);

// Blocks until what any process has put into `store` would last through a power cut, as far as the store
// still has it. It does not wait for puts in flight.
//
// Returns KVF_ERROR_IO if the disk fails, and KVF_ERROR_TIMEOUT once it has been stalled for 10 seconds.
kvf_status kvf_store_flush(const struct kvf_store *store,
                           struct kvf_error **error);

// Removes all keys of one space of `store`, held or not, and voids their puts in flight. It blocks until that
// is durable, which takes no longer for more keys.
//
// - `space`: an id from kvf_store_spaces or kvf_binding_space, or NULL for every space. One that has no keys
//   is no error.
//
// After KVF_ERROR_IO or KVF_ERROR_TIMEOUT the keys are gone all the same, but may be back after a restart.
kvf_status kvf_store_clear(const struct kvf_store *store,
                           const char *space,
                           struct kvf_error **error);

// Blocks while it reads and checks every block that `store` has on disk, and its index file. Others may use
// the store meanwhile.
//
// - `options`: NULL to change nothing. Its progress callback runs on this thread, during this call.
// - `verification`: receives the findings. The caller sets its `size`.
//
// Damage is a finding, not a failure. Returns KVF_ERROR_IO if the index file cannot be read, or a repair
// cannot be written.
kvf_status kvf_store_verify(const struct kvf_store *store,
                            const struct kvf_store_verify_options *options,
                            struct kvf_store_verification *verification,
                            struct kvf_error **error);

// Frees `store`, or ignores NULL. It blocks while it flushes, and only logs a failure of that, so call
// kvf_store_flush first to learn of one. Bindings, holds and transfers in flight keep the store open in this
// process, and the last of them to go flushes again. Its memory goes back to the system with the last process.
void kvf_store_free(struct kvf_store *store);

// Gives access to the keys of one model in `store`. The identity and the members' names, dtypes and whole
// geometry make a space of keys. Their layouts, shards and order do not, so what two ranks put, one or four
// can get. The first bind of a cache on a GPU blocks while it pins the memory tier, and any other is cheap.
//
// - `identity`: names all that the values depend on, such as the model and its weights, in 1 to 65,536 bytes.
// - `members`, `count`: the caches under each key, from 1 to 1,024.
// - `options`: NULL for the defaults.
// - `binding`: receives a handle, for the caller to free with kvf_binding_free.
//
// Returns KVF_ERROR_INVALID_ARGUMENT if two members have one name, a shard is out of range, or a budget is too
// small for one block; and KVF_ERROR_UNSUPPORTED for a file, a remote cache, a pool with a codec, or memory on
// another GPU than the context's.
kvf_status kvf_store_bind(const struct kvf_store *store,
                          const char *identity,
                          const struct kvf_member *members,
                          size_t count,
                          const struct kvf_bind_options *options,
                          struct kvf_binding **binding,
                          struct kvf_error **error);

// Returns the id of the space of `binding`, in 32 hexadecimal digits, or "" for NULL. The handle owns the
// string, which lives until kvf_binding_free.
const char *kvf_binding_space(const struct kvf_binding *binding);

// Starts to store this process's layers and heads of blocks under keys of `binding`. A key that is there is
// only touched. The transfer ends when the engine may reuse its blocks and every process can find the parts.
// The disk is written behind, unless the store has no memory tier.
//
// - `keys`, `lengths`, `count`: as kvf_binding describes them.
// - `blocks`: one id for each key, which names a block of every cache of the binding.
// - `flags`: 0, or KVF_COPY_BY_LAYER to make layer n of this process's caches stage n.
// - `order`, `stream`, `options`, `transfer`: as in kvf_transfer_submit, so the caller frees the handle, and
//   NULL means a wait. Under KVF_ORDER_ON_STREAM the call returns when host threads are done.
//
// The transfer is one copy, with a position for each key. That fails with KVF_ERROR_NO_ROOM if all that could
// be evicted is held. Returns KVF_ERROR_INVALID_ARGUMENT for a bad key or id, or if the binding has only layouts.
kvf_status kvf_binding_put(const struct kvf_binding *binding,
                           const uint8_t *keys,
                           const uint32_t *lengths,
                           size_t count,
                           const int64_t *blocks,
                           uint32_t flags,
                           uint32_t order,
                           void *stream,
                           const struct kvf_transfer_options *options,
                           struct kvf_transfer **transfer,
                           struct kvf_error **error);

// Starts to bring keys of `binding` into blocks, from the nearest tier. What comes from the disk is verified,
// and kept in memory. The keys are looked up now, or when the transfer starts if it is to follow another.
//
// `keys`, `lengths`, `count`, `blocks`, `flags`, `order`, `stream`, `options` and `transfer` are as in
// kvf_binding_put, and so are the refusals. No block may be named twice.
//
// A position fails with KVF_ERROR_NOT_FOUND for a miss, or with KVF_ERROR_CORRUPT for a damaged key, which is
// dropped so that it can be put again. The others arrive.
kvf_status kvf_binding_get(const struct kvf_binding *binding,
                           const uint8_t *keys,
                           const uint32_t *lengths,
                           size_t count,
                           const int64_t *blocks,
                           uint32_t flags,
                           uint32_t order,
                           void *stream,
                           const struct kvf_transfer_options *options,
                           struct kvf_transfer **transfer,
                           struct kvf_error **error);

// Starts to verify keys of `binding` into the memory tier: this process's layers and heads, or all if it has
// only layouts.
//
// - `keys`, `lengths`, `count`: as kvf_binding describes them.
// - `order`, `stream`: KVF_ORDER_NONE and NULL, since it touches no cache. Any other is KVF_ERROR_UNSUPPORTED.
// - `options`, `transfer`: as in kvf_transfer_submit, so the caller frees the handle, and NULL means a wait.
//
// Positions fail as those of kvf_binding_get do, or with KVF_ERROR_NO_ROOM.
kvf_status kvf_binding_prefetch(const struct kvf_binding *binding,
                                const uint8_t *keys,
                                const uint32_t *lengths,
                                size_t count,
                                uint32_t order,
                                void *stream,
                                const struct kvf_transfer_options *options,
                                struct kvf_transfer **transfer,
                                struct kvf_error **error);

// Stores in `matched` how many leading keys `binding` has, in any tier. It never waits for the disk, and does
// not count as a use of them. `keys`, `lengths` and `count` are as kvf_binding describes them.
kvf_status kvf_binding_match(const struct kvf_binding *binding,
                             const uint8_t *keys,
                             const uint32_t *lengths,
                             size_t count,
                             size_t *matched,
                             struct kvf_error **error);

// Says which keys `binding` has, in any tier. It never waits for the disk, and does not count as a use of them.
//
// - `keys`, `lengths`, `count`: as kvf_binding describes them.
// - `found`: the caller's array, which gets 1 for each key that is there and 0 for each that is not.
kvf_status kvf_binding_contains(const struct kvf_binding *binding,
                                const uint8_t *keys,
                                const uint32_t *lengths,
                                size_t count,
                                uint8_t *found,
                                struct kvf_error **error);

// Removes keys of `binding`, held or not, and voids their puts in flight. It blocks until that is durable. A key
// that is not there is no error. `keys`, `lengths` and `count` are as kvf_binding describes them.
//
// After KVF_ERROR_IO or KVF_ERROR_TIMEOUT the keys are gone all the same, but may be back after a restart.
kvf_status kvf_binding_remove(const struct kvf_binding *binding,
                              const uint8_t *keys,
                              const uint32_t *lengths,
                              size_t count,
                              struct kvf_error **error);

// Does what kvf_store_clear does, for the space of `binding`.
kvf_status kvf_binding_clear(const struct kvf_binding *binding, struct kvf_error **error);

// Frees `binding`, or ignores NULL. Its holds and transfers go on. If it is the last thing that keeps the store
// open, it blocks as kvf_store_free does.
void kvf_binding_free(struct kvf_binding *binding);

// Lists what any process has stored or evicted in the space of `binding`, oldest first. It does not wait. The
// store keeps only its latest changes, and says when a reader has missed some.
//
// - `cursor`: one that an earlier call gave, or 0 for when the first of the present processes opened the store.
//   The keys that it found then make no events.
// - `events`, `capacity`: the caller's array.
// - `info`: receives how many there are, and the next cursor. The caller sets its `size`.
kvf_status kvf_binding_feed(const struct kvf_binding *binding,
                            uint64_t cursor,
                            struct kvf_key_event *events,
                            size_t capacity,
                            struct kvf_feed_info *info,
                            struct kvf_error **error);

// Holds the leading keys that `binding` has, or under KVF_BIND_NO_PREFIX all that it has. It never waits for
// the disk.
//
// - `keys`, `lengths`, `count`: as kvf_binding describes them.
// - `flags`: 0 or KVF_HOLD_IN_MEMORY.
// - `hold`: receives a handle, even if no key is there, for the caller to free with kvf_hold_free.
//
// Returns KVF_ERROR_NO_ROOM if the store's memory is full of held keys.
kvf_status kvf_binding_hold(const struct kvf_binding *binding,
                            const uint8_t *keys,
                            const uint32_t *lengths,
                            size_t count,
                            uint32_t flags,
                            struct kvf_hold **hold,
                            struct kvf_error **error);

// Stores in `count` how many leading keys `hold` holds. That never changes.
kvf_status kvf_hold_count(const struct kvf_hold *hold, size_t *count, struct kvf_error **error);

// Stores in `count` how many leading keys of `hold` a get would now find in memory. Under KVF_HOLD_IN_MEMORY,
// they stay there.
kvf_status kvf_hold_count_in_memory(const struct kvf_hold *hold,
                                    size_t *count,
                                    struct kvf_error **error);

// Says which keys `hold` holds. Under KVF_BIND_NO_PREFIX, those after a miss are held too.
//
// - `held`, `count`: the caller's array, with exactly one entry for each key that kvf_binding_hold was given.
//   Each gets 1 if its key is held, and otherwise 0.
kvf_status kvf_hold_list(const struct kvf_hold *hold,
                         uint8_t *held,
                         size_t count,
                         struct kvf_error **error);

// Frees `hold`, so that its keys can be evicted, or ignores NULL. A get in flight keeps its own. If it is the
// last thing that keeps the store open, it blocks as kvf_store_free does.
void kvf_hold_free(struct kvf_hold *hold);

// Reads every figure of `store` at one time, without waiting for the disk. Its counters are those of all its
// processes, and outlive a restart.
//
// - `samples`, `capacity`: the caller's array, which gets as many as fit. Each has only a name, such as "keys"
//   or "disk_hits", and a value. Later releases may add names.
// - `count`: receives how many there are in all, which is the same at every call. So a capacity of 0 asks for it.
kvf_status kvf_store_stats(const struct kvf_store *store,
                           struct kvf_sample *samples,
                           size_t capacity,
                           size_t *count,
                           struct kvf_error **error);

// Renders the figures that `store` has now as a page of Prometheus's text format, version 0.0.4. Each name
// starts with "kvferry_store_".
//
// - `text`, `capacity`: the caller's buffer, which gets as much as fits, with a NUL.
// - `length`: receives the length of the whole text, without its NUL. The text was cut unless that is less
//   than the capacity. Figures gain digits, so leave room to spare in the next call.
kvf_status kvf_store_render(const struct kvf_store *store,
                            char *text,
                            size_t capacity,
                            size_t *length,
                            struct kvf_error **error);

// Lists the spaces of `store` that have any part of a key, the newest first. It does not wait for the disk.
//
// - `spaces`, `capacity`: the caller's array, which gets as many as fit.
// - `count`: receives how many there are in all. Other processes can change that between two calls.
kvf_status kvf_store_spaces(const struct kvf_store *store,
                            struct kvf_space *spaces,
                            size_t capacity,
                            size_t *count,
                            struct kvf_error **error);

// For kvferry's Python package alone. Returns the address of its private function `name`, or NULL if there
// is none. Those functions change with the package, and no other program may rely on them. It does not
// block.
const void *kvf_python_function(const char *name);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* KVFERRY_H */
