"""An engine's memory in any tier, described through NumPy's views of it."""

import kvferry as kf
import numpy as np


def leaves(arrays):
    return [leaf for each in arrays for leaf in leaves(each)] if isinstance(arrays, list) else [arrays]


class Placed:
    """A dense array's bytes in a tier. They go there and back as plain bytes, so no layout can hide its own fault."""

    def __init__(self, array, tier):
        self.array, self.buffer = array, None
        if tier != "system":
            self.buffer = kf.Buffer.allocate(array.nbytes, tier)
            kf.copy_bytes(array, self.buffer).wait()

    def wrap(self, views, axes):
        """The cache that `kf.wrap` makes of views of the array, over the bytes in the tier."""
        assert all(np.may_share_memory(view, self.array) for view in leaves(views)), "NumPy made a copy"
        cache = kf.wrap(views, axes)
        if self.buffer is None:
            return cache
        offsets = [view.ctypes.data - self.array.ctypes.data for view in leaves(views)]
        return kf.Cache.bind(cache.layout, [self.buffer] * len(offsets), offsets)

    def read(self):
        if self.buffer is not None:
            kf.copy_bytes(self.buffer, self.array).wait()
        return self.array
