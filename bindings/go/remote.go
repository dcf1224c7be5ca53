package kvferry

// #include <kvferry.h>
import "C"

import (
	"context"
	"slices"
	"time"
	"unsafe"
)

// MaxMessageBytes is the most bytes in a notification.
const MaxMessageBytes = C.KVF_MAX_MESSAGE_BYTES

// Access is what the holder of a descriptor may do.
type Access uint32

const (
	ReadOnly Access = C.KVF_ACCESS_READ_ONLY
	Writable Access = C.KVF_ACCESS_WRITABLE
)

// AllocateShared allocates a zeroed cache in system or pinned memory that can be exported with no agent.
func (c *Context) AllocateShared(layout *Layout, tier Tier) (*Cache, error) {
	return c.AllocateSharedWith(layout, tier, nil)
}

// AllocateSharedWith is the same with options, of which a shared pool takes only a codec and a budget.
func (c *Context) AllocateSharedWith(layout *Layout, tier Tier, options *AllocateOptions) (*Cache, error) {
	return get(func(s *scope) *Cache {
		var made *C.kvf_cache
		s.check(C.kvf_cache_allocate(c.raw(s), layout.raw(s), C.uint32_t(tier), options.raw(s, C.KVF_ALLOCATE_SHARED), &made, &s.err))
		return newCache(made)
	})
}

// Export is a cache's descriptor. Close it once it is sent.
type Export struct {
	Bytes  []byte
	FDs    []int // To send with the bytes, in order, as by syscall.UnixRights. Close closes them.
	handle *handle
}

// Export describes a cache for another process. With a nil agent, that process is on this machine, and
// the cache lies in device memory or a shared pool.
func (c *Cache) Export(access Access, agent *Agent) (*Export, error) {
	return get(func(s *scope) *Export {
		var made *C.kvf_export
		s.check(C.kvf_cache_export(c.raw(s), agent.raw(s), C.uint32_t(access), &made, &s.err))
		var byteCount, fdCount C.size_t
		bytes, fds := C.kvf_export_bytes(made, &byteCount), C.kvf_export_fds(made, &fdCount)
		return &Export{
			Bytes:  slices.Clone(unsafe.Slice((*byte)(bytes), byteCount)),
			FDs:    convertEach(unsafe.Slice(fds, fdCount), func(fd C.int) int { return int(fd) }),
			handle: newHandle(unsafe.Pointer(made), func() { C.kvf_export_free(made) }),
		}
	})
}

// Close closes the file descriptors.
func (e *Export) Close() error { return orDefault(e).handle.close() }

// Import gives the cache that a descriptor describes. The fds stay the caller's. A descriptor made
// through an agent needs one here too, and the call blocks until the peer answers.
func (c *Context) Import(descriptor []byte, fds []int, agent *Agent) (*Cache, error) {
	return get(func(s *scope) *Cache {
		raw := convertEach(fds, func(fd int) C.int { return C.int(fd) })
		var made *C.kvf_cache
		s.check(C.kvf_cache_import(c.raw(s), agent.raw(s), pinBytes(s, descriptor), C.size_t(len(descriptor)),
			pinSlice(s, raw), C.size_t(len(raw)), &made, &s.err))
		return newCache(made)
	})
}

func pinBytes(s *scope, bytes []byte) unsafe.Pointer {
	return unsafe.Pointer(pinSlice(s, slices.Clone(bytes)))
}

// Notify sends a message to the agent that exported this remote cache: when after ends, however it does,
// or with nil at once. It does not wait.
func (c *Cache) Notify(message []byte, after *Transfer) error {
	return do(func(s *scope) {
		s.check(C.kvf_cache_notify(c.raw(s), after.raw(s), pinBytes(s, message), C.size_t(len(message)), &s.err))
	})
}

// AgentOptions tunes an agent.
type AgentOptions struct {
	_ growable

	// How long a peer may leave an import, or one piece of a transfer, unanswered. The default is 30 s,
	// and a negative one is for ever.
	Timeout time.Duration

	// The path of NIXL's libnixl_capi.so or of its folder. It is tried after KVFERRY_NIXL_LIB, and before
	// the usual places. A process loads NIXL once, so its first agent decides.
	NIXLLibrary string
}

// Agent is a NIXL endpoint that serves this process's exports and reaches other agents'.
type Agent handle

// NewAgent loads NIXL and starts listening on one network device, such as "eth0" or "mlx5_0:1".
func NewAgent(device string, options *AgentOptions) (*Agent, error) {
	return get(func(s *scope) *Agent {
		raw := C.kvf_agent_options{size: C.sizeof_kvf_agent_options, timeout_ns: C.KVF_FOREVER}
		if timeout := orDefault(options).Timeout; timeout >= 0 {
			raw.timeout_ns = C.uint64_t(timeout)
		}
		raw.nixl_library = s.optionalText("NIXLLibrary", orDefault(options).NIXLLibrary)
		var made *C.kvf_agent
		s.check(C.kvf_agent_create(s.text("device", device), &raw, &made, &s.err))
		return (*Agent)(newHandle(unsafe.Pointer(made), func() { C.kvf_agent_free(made) }))
	})
}

func (a *Agent) raw(s *scope) *C.kvf_agent { return (*C.kvf_agent)(s.use((*handle)(a))) }

// Close lets the agent end, once the caches imported through it are closed too.
func (a *Agent) Close() error { return (*handle)(a).close() }

// Notification is a peer's message.
type Notification struct {
	_ growable

	Message []byte
	Arrived bool // Whether every position of the sender's transfer arrived.
}

// Receive takes the oldest notification, waiting for one.
func (a *Agent) Receive(ctx context.Context) (received Notification, err error) {
	raw := &C.kvf_notification{size: C.sizeof_kvf_notification}
	err = await(ctx, func(s *scope, timeout C.uint64_t) {
		s.check(C.kvf_agent_receive(a.raw(s), timeout, raw, &s.err))
		received = Notification{
			Message: C.GoBytes(unsafe.Pointer(&raw.message), C.int(raw.count)),
			Arrived: raw.arrived != 0,
		}
	})
	return received, err
}
