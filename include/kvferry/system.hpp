// The library's version, the driver and its GPUs.

#ifndef KVFERRY_SYSTEM_HPP
#define KVFERRY_SYSTEM_HPP

#include <string>

#include "types.hpp"

KVFERRY_NAMESPACE_BEGIN

struct DriverInfo {
    /// The newest CUDA that the driver supports, as 1000 * major + 10 * minor.
    uint32_t version;
    uint32_t devices;
    bool batch_copy;

    using Raw = kvf_driver_info;
    static DriverInfo from(const Raw &raw) { return {raw.version, raw.devices, raw.batch_copy != 0}; }
};

struct DeviceInfo {
    std::string name;
    uint64_t memory_bytes;
    uint32_t multiprocessors;
    /// 10 * major + minor.
    uint32_t compute_capability;

    using Raw = kvf_device_info;
    static DeviceInfo from(const Raw &raw) {
        return {raw.name, raw.memory_bytes, raw.multiprocessors, raw.compute_capability};
    }
};

inline const char *version() noexcept { return kvf_library_version(); }

/// Loads the CUDA driver. Status::no_gpu says what is missing.
inline Result<DriverInfo> driver_info() { return detail::describe<DriverInfo>(kvf_driver_describe); }

inline Result<DeviceInfo> device_info(int32_t device) {
    return detail::describe<DeviceInfo>(kvf_device_describe, device);
}

KVFERRY_NAMESPACE_END

#endif
