"""Sleep mode for a cache in host memory: as on a GPU, its contents are lost, and touching it asleep is a fault."""

import ctypes
import mmap

from vllm.device_allocator.sleep_mode_backend import SleepModeBackend

PROT_NONE = 0
libc = ctypes.CDLL(None, use_errno=True)
libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def protect(storage, protection):
    """Covers the pages that `storage` has to itself."""
    start = -(-storage.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    end = (storage.data_ptr() + storage.nbytes()) // mmap.PAGESIZE * mmap.PAGESIZE
    if libc.mprotect(start, end - start, protection) != 0:
        raise OSError(ctypes.get_errno(), "mprotect failed")


class UnmappingSleep(SleepModeBackend):
    def __init__(self, caches):
        self.storages = [cache.untyped_storage() for cache in caches]

    def suspend(self, discardable=()):
        for storage in self.storages:
            storage.fill_(0xFF)
        for storage in self.storages:
            protect(storage, PROT_NONE)

    def resume(self, tags=None):
        if tags is None or "kv_cache" in tags:
            for storage in self.storages:
                protect(storage, mmap.PROT_READ | mmap.PROT_WRITE)
