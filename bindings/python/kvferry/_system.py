"""What this machine has."""

from dataclasses import dataclass

from . import _abi as abi
from ._errors import NoGpuError
from ._library import describe, lib
from ._values import i32

VERSION: str = lib.kvf_library_version().decode()


@dataclass(frozen=True)
class DriverInfo:
    """The newest CUDA that the driver supports, how many GPUs it shows, and whether it has cuMemcpyBatchAsync."""

    version: tuple[int, int]
    devices: int
    batch_copy: bool


@dataclass(frozen=True)
class DeviceInfo:
    """One GPU."""

    name: str
    memory_bytes: int
    multiprocessors: int
    compute_capability: tuple[int, int]


def driver_info() -> DriverInfo:
    """Loads the CUDA driver and describes it. NoGpuError says what is missing."""
    info = describe(abi.kvf_driver_info, lib.kvf_driver_describe)
    return DriverInfo((info.version // 1000, info.version % 1000 // 10), info.devices, bool(info.batch_copy))


def device_info(device: int = 0) -> DeviceInfo:
    """Describes one GPU, without making a context on it."""
    info = describe(abi.kvf_device_info, lib.kvf_device_describe, i32(device, "device"))
    return DeviceInfo(info.name.decode(), info.memory_bytes, info.multiprocessors, divmod(info.compute_capability, 10))


def has_gpu() -> bool:
    """Whether there is a usable driver with a GPU."""
    try:
        return driver_info().devices > 0
    except NoGpuError:
        return False
