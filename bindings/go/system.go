package kvferry

// #include <kvferry.h>
import "C"

// Version gives the library's version, such as "1.2.3".
func Version() string { return C.GoString(C.kvf_library_version()) }

// DriverInfo describes the CUDA driver.
type DriverInfo struct {
	_ growable

	Version   int // The newest CUDA that it supports, as 1000*major + 10*minor.
	Devices   int
	BatchCopy bool // Whether it has cuMemcpyBatchAsync.
}

// Driver loads the CUDA driver and describes it. [ErrNoGPU] says what is missing.
func Driver() (DriverInfo, error) {
	return get(func(s *scope) DriverInfo {
		raw := C.kvf_driver_info{size: C.sizeof_kvf_driver_info}
		s.check(C.kvf_driver_describe(&raw, &s.err))
		return DriverInfo{
			Version: int(raw.version), Devices: int(raw.devices),
			BatchCopy: raw.batch_copy != 0,
		}
	})
}

// DeviceInfo describes one GPU.
type DeviceInfo struct {
	_ growable

	Name              string
	MemoryBytes       uint64
	Multiprocessors   int
	ComputeCapability int // 10*major + minor.
}

// Device describes one GPU, without making a context on it.
func Device(device int32) (DeviceInfo, error) {
	return get(func(s *scope) DeviceInfo {
		raw := C.kvf_device_info{size: C.sizeof_kvf_device_info}
		s.check(C.kvf_device_describe(C.int32_t(device), &raw, &s.err))
		name := C.GoString(&raw.name[0])
		return DeviceInfo{
			Name: name, MemoryBytes: uint64(raw.memory_bytes),
			Multiprocessors: int(raw.multiprocessors), ComputeCapability: int(raw.compute_capability),
		}
	})
}
