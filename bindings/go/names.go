package kvferry

import "fmt"

// nameOf gives a value that a later library added as its type and number, such as "kvferry.Route(9)".
func nameOf[T ~int32 | ~uint32](names map[T]string, value T) string {
	if name, known := names[value]; known {
		return name
	}
	return fmt.Sprintf("%T(%d)", value, int64(value))
}

var statusNames = map[Status]string{
	OK: "Ok", ErrInvalidArgument: "InvalidArgument", ErrUnsupported: "Unsupported", ErrNoGPU: "NoGpu",
	ErrOutOfMemory: "OutOfMemory", ErrCUDA: "Cuda", ErrTimeout: "Timeout", ErrCancelled: "Cancelled",
	ErrBusy: "Busy", ErrIO: "Io", ErrCorrupt: "Corrupt", ErrNotFound: "NotFound", ErrRemote: "Remote",
	ErrInternal: "Internal", ErrNoRoom: "NoRoom",
}

// String gives its name, such as "NotFound". A Status is an error, so fmt prints [Status.Error] instead.
func (s Status) String() string { return nameOf(statusNames, s) }

var dtypeNames = map[Dtype]string{
	F16: "F16", BF16: "BF16", F32: "F32", F64: "F64", F8E4M3: "F8_E4M3", F8E5M2: "F8_E5M2", U8: "U8", I8: "I8",
	U16: "U16", I16: "I16", U32: "U32", I32: "I32", U64: "U64", I64: "I64", Bool: "BOOL", C64: "C64",
	F8E8M0: "F8_E8M0", F8E4M3FNUZ: "F8_E4M3FNUZ", F8E5M2FNUZ: "F8_E5M2FNUZ", F6E2M3: "F6_E2M3",
	F6E3M2: "F6_E3M2", F4: "F4",
}

// String gives its name, such as "BF16".
func (d Dtype) String() string { return nameOf(dtypeNames, d) }

var tierNames = map[Tier]string{
	TierSystem: "system", TierPinned: "pinned", TierDevice: "device", TierFile: "file", TierRemote: "remote",
}

// String gives its name, such as "pinned".
func (t Tier) String() string { return nameOf(tierNames, t) }

var codecNames = map[Codec]string{CodecNone: "none", CodecLossless: "lossless"}

// String gives its name, such as "lossless".
func (c Codec) String() string { return nameOf(codecNames, c) }

var routeNames = map[Route]string{
	RouteAny: "any", RouteCPU: "cpu", RoutePlain: "plain", RouteKernel: "kernel", RouteRing: "ring",
	RouteStaged: "staged", RouteFile: "file", RouteRemote: "remote",
}

// String gives its name, such as "cpu".
func (r Route) String() string { return nameOf(routeNames, r) }

var blockStateNames = map[BlockState]string{
	BlockEmpty: "empty", BlockComplete: "complete", BlockIncomplete: "incomplete", BlockDamaged: "damaged",
}

// String gives its name, such as "complete".
func (b BlockState) String() string { return nameOf(blockStateNames, b) }

var axisNames = map[Axis]string{
	AxisBlock: "block", AxisLayer: "layer", AxisKV: "kv", AxisToken: "token", AxisHead: "head", AxisDim: "dim",
}

// String gives its name, such as "layer".
func (a Axis) String() string { return nameOf(axisNames, a) }

var counterNames = map[Counter]string{
	CounterBytes: "bytes", CounterTransfers: "transfers", CounterFailures: "failures",
	CounterNanoseconds: "nanoseconds", CounterStagingPeakBytes: "staging_peak_bytes",
	CounterBatchFallbacks: "batch_fallbacks", CounterBufferedIOFallbacks: "buffered_io_fallbacks",
	CounterThreadIOFallbacks: "thread_io_fallbacks", CounterDirectIOBytes: "direct_io_bytes",
	CounterBufferedIOBytes: "buffered_io_bytes", CounterReplayIDErrors: "replay_id_errors",
	CounterMisses: "misses", CounterArrivedBytes: "arrived_bytes",
	CounterPackedRawBytes: "packed_raw_bytes", CounterPackedBytes: "packed_bytes",
}

// String gives its name, such as "transfers".
func (c Counter) String() string { return nameOf(counterNames, c) }

var logLevelNames = map[LogLevel]string{
	LogError: "error", LogWarning: "warning", LogDebug: "debug",
}

// String gives its name, such as "warning".
func (l LogLevel) String() string { return nameOf(logLevelNames, l) }

var kindNames = map[Kind]string{
	Inferred: "inferred", HostToDevice: "host_to_device", DeviceToHost: "device_to_host",
	DeviceToDevice: "device_to_device",
}

// String gives its name, such as "host_to_device".
func (k Kind) String() string { return nameOf(kindNames, k) }

var batchModeNames = map[BatchMode]string{
	BatchAuto: "auto", BatchOrSingle: "batch_or_single", BatchSingle: "single", BatchOnly: "batch_only",
	BatchKernel: "kernel",
}

// String gives its name, such as "batch_or_single".
func (b BatchMode) String() string { return nameOf(batchModeNames, b) }

var formNames = map[Form]string{
	FormNHDStack: "nhd_stack", FormHNDStack: "hnd_stack", FormUniversal: "universal",
	FormNHDOperational: "nhd_operational", FormHNDOperational: "hnd_operational",
}

// String gives its name, such as "hnd_stack".
func (f Form) String() string { return nameOf(formNames, f) }

var accessNames = map[Access]string{
	ReadOnly: "read_only", Writable: "writable",
}

// String gives its name, such as "writable".
func (a Access) String() string { return nameOf(accessNames, a) }

var keyEventKindNames = map[KeyEventKind]string{KeyStored: "stored", KeyEvicted: "evicted", KeyCleared: "cleared"}

// String gives its name, such as "evicted".
func (k KeyEventKind) String() string { return nameOf(keyEventKindNames, k) }
