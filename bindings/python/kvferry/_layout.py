"""Layouts: a dtype and a list of axes with extents and strides."""

from collections.abc import Iterable
from ctypes import byref, c_uint64, create_string_buffer
from typing import NamedTuple

from . import _abi as abi
from ._handles import Handle, create
from ._library import call, describe, lib
from ._values import AXES, DTYPES, dtype_code, items, refuse, text, u32, u64


class Geometry(NamedTuple):
    """The extent of every axis. One that a cache lacks has extent 1."""

    blocks: int = 1
    layers: int = 1
    kv: int = 1
    tokens: int = 1
    heads: int = 1
    dim: int = 1


class Stride(NamedTuple):
    """One axis, or one part of a split axis. `bytes` is 0 where the axis chooses a buffer."""

    axis: str
    extent: int
    bytes: int


class Layout(Handle):
    """A dtype and a list of axes with extents and strides. It holds no memory.

    Args:
        axes: An axis string, such as "layer / kv block token head dim", or a preset: "nhd", "hnd", "operational",
            "fully_contiguous", "universal" or "layer_separate". Axes before a "/" choose a buffer. "axis:N" gives the
            extent of one part of a split axis, and "axis@N" a stride in bytes.
        like: A cache or layout that supplies the dtype and every extent that is not given.
        dtype: A safetensors name, such as "BF16", or a framework's dtype.
        extents: `blocks`, `layers`, `kv`, `tokens`, `heads` and `dim`. With no `like`, the default is 1.
    """

    __slots__ = ()

    def __init__(self, axes: str, *, like: object = None, dtype: object = None, **extents: int) -> None:
        self._raw = None
        model = getattr(like, "layout", like)
        if like is not None and not isinstance(model, Layout):
            raise refuse("like", like, "pass a Cache or a Layout")
        known = model.geometry if isinstance(model, Layout) else Geometry()
        dtype = model.dtype if dtype is None and isinstance(model, Layout) else dtype
        for name in extents.keys() - Geometry._fields:
            raise refuse("a keyword", name, f"the extents are {', '.join(Geometry._fields)}")
        geometry = abi.kvf_geometry(**{name: u64(value, name) for name, value in (known._asdict() | extents).items()})
        arguments = text(axes, "axes"), dtype_code(dtype), byref(geometry)
        self._raw = create(lib.kvf_layout_free, lib.kvf_layout_parse, *arguments)

    @classmethod
    def from_strides(cls, strides: Iterable[tuple[str, int, int]], dtype: object, buffer_axes: int = 0) -> "Layout":
        """Makes a layout from (axis, extent, bytes), outermost first. The first `buffer_axes` choose a buffer."""
        given = items(strides, "strides")
        packed = (abi.kvf_stride * len(given))()
        for index, stride in enumerate(given):
            if not isinstance(stride, tuple | list) or len(stride) != 3:
                raise refuse(f"strides[{index}]", stride, "pass (axis, extent, bytes)")
            axis, extent, step = stride
            code = AXES.code(axis, "an axis")
            packed[index] = abi.kvf_stride(code, u64(extent, f"{axis}'s extent"), u64(step, f"{axis}'s stride"))
        arguments = packed, len(given), u32(buffer_axes, "buffer_axes"), dtype_code(dtype)
        return cls._adopt(create(lib.kvf_layout_free, lib.kvf_layout_create, *arguments))

    def _info(self) -> abi.kvf_layout_info:
        return describe(abi.kvf_layout_info, lib.kvf_layout_describe, self._open())

    @property
    def dtype(self) -> str:
        """The elements' safetensors name, such as "BF16"."""
        return DTYPES.name(self._info().dtype)

    @property
    def geometry(self) -> Geometry:
        """The extent of every axis."""
        extents = self._info().geometry
        return Geometry(*(getattr(extents, name) for name in Geometry._fields))

    @property
    def strides(self) -> list[Stride]:
        """The axes, outermost first."""
        info = self._info()
        return [Stride(AXES.name(each.axis), each.extent, each.bytes) for each in info.strides[: info.stride_count]]

    @property
    def buffer_axes(self) -> int:
        """How many of the leading axes choose a buffer."""
        return int(self._info().buffer_axes)

    @property
    def buffer_count(self) -> int:
        """How many buffers a cache of this layout has."""
        return int(self._info().buffer_count)

    @property
    def buffer_bytes(self) -> int:
        """The least size of each buffer."""
        return int(self._info().buffer_bytes)

    @property
    def block_bytes(self) -> int:
        """The payload of one block, without padding."""
        return int(self._info().block_bytes)

    def locate(self, block: int, layer: int = 0, kv: int = 0) -> tuple[int, int]:
        """The buffer and the byte offset at which a (block, layer, kv) region starts."""
        buffer, offset = c_uint64(), c_uint64()
        region = u64(block, "block"), u64(layer, "layer"), u64(kv, "kv")
        call(lib.kvf_layout_locate, self._open(), *region, byref(buffer), byref(offset))
        return buffer.value, offset.value

    def __str__(self) -> str:
        raw = self._open()
        written = create_string_buffer(lib.kvf_layout_format(raw, None, 0) + 1)
        lib.kvf_layout_format(raw, written, len(written))
        return written.value.decode()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._summary() == other._summary()

    def __hash__(self) -> int:
        return hash(self._summary())

    def _summary(self) -> str:
        return f"{self.dtype} {str(self)!r}"


def layout_of(axes: "str | Layout", like: object, dtype: object, extents: dict[str, int]) -> Layout:
    """Reads the arguments that every maker of a cache shares."""
    if not isinstance(axes, Layout):
        return Layout(axes, like=like, dtype=dtype, **extents)
    if like is not None or dtype is not None or extents:
        raise refuse("axes", axes, "a Layout is complete, so leave out like, dtype and the extents")
    return axes


def dtype_size(dtype: object) -> int:
    """Bytes in one element of a cache's dtype."""
    return int(lib.kvf_dtype_size(dtype_code(dtype)))
