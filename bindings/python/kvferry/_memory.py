"""Buffers and caches."""

import ctypes
from collections.abc import Callable, Iterable
from ctypes import addressof, byref, c_uint32, c_uint64, c_void_p
from typing import TYPE_CHECKING, Any

from . import _abi as abi
from . import _native as native
from ._anchors import distinct, refuse_moved
from ._arrays import View, view_of
from ._context import Context, context_for, device_number
from ._errors import InvalidArgumentError, UnsupportedError
from ._handles import Handle, Raw, create, raw_of
from ._layout import Geometry, Layout, layout_of
from ._library import call, describe, fetch, lib, sized
from ._process import Process
from ._streams import current_device
from ._values import CODECS, TIERS, address, instance, integer, items, numbers, u32, u64

if TYPE_CHECKING:
    from typing_extensions import Self


def context_of(context: Context | None, device: object, tier: str | None, near: int | None = None) -> Context:
    """The caller's context, or the default one for `device`, or for the GPU `near` if the tier needs one."""
    if context is not None:
        if device is not None and instance(context, "context", Context).device != device_number(device):
            raise InvalidArgumentError(f"device is {device!r}, but context is {context!r}")
        return instance(context, "context", Context)
    if device is not None:
        return context_for(device_number(device))
    if tier in ("pinned", "device"):
        return context_for(current_device() if near is None else near)
    return context_for(None)


def _tier_for(tier: str | None, device: object) -> str:
    return tier if tier is not None else "system" if device_number(device) is None else "device"


def allocate_options(alignment: int, numa_node: int | None) -> abi.kvf_allocate_options:
    options = sized(abi.kvf_allocate_options, alignment=u64(alignment, "alignment"))
    if numa_node is not None:
        options.node_storage = c_uint32(u32(numa_node, "numa_node"))
        options.numa_node = addressof(options.node_storage)
    return options


def set_packing(options: abi.kvf_allocate_options, codec: str | None, budget_bytes: int | None) -> None:
    options.codec = CODECS.optional(codec, "codec")
    if budget_bytes is not None:
        options.budget_bytes = integer(budget_bytes, "budget_bytes", 1, 2**64 - 1)


def _borrow_options(tier: str | None, read_only: bool) -> abi.kvf_borrow_options:
    flags = abi.KVF_BORROW_READ_ONLY if read_only else 0
    return sized(abi.kvf_borrow_options, tier=TIERS.optional(tier, "tier"), flags=flags)


def _borrow(
    free: Callable[..., None],
    function: Callable[..., int],
    arguments: Iterable[object],
    options: abi.kvf_borrow_options,
    owner: object,
) -> Raw:
    """Calls a function that borrows memory, and keeps `owner` until the library has finished with that."""
    loan = Process.current.lend(owner)
    options.release, options.release_user_data = native.RELEASE, loan
    return create(free, function, *arguments, byref(options), loan=loan)


def tier_of(view: View) -> str:
    return "device" if view.device is not None else "pinned" if view.pinned else "system"


class Memory(Handle):
    """What buffers and caches share.

    Attributes:
        tier: "system", "pinned" or "device"; for a cache also "file" or "remote".
        device: The GPU that holds device memory, or None.
        read_only: Whether writes are refused.
    """

    __slots__ = ("_framework", "_gpu", "device", "read_only", "tier")
    tier: str
    device: int | None
    read_only: bool
    # The GPU whose default context serves it: the one that holds it, or pinned it.
    _gpu: int | None
    # Whose current stream orders its transfers.
    _framework: str

    @classmethod
    def _describe(cls, raw: Raw) -> Any:
        raise NotImplementedError

    @classmethod
    def _of(cls, raw: Raw, gpu: int | None, framework: str = "") -> "Self":
        memory, info = cls._adopt(raw), cls._describe(raw)
        memory.tier, memory.read_only = TIERS.name(info.tier), bool(info.read_only)
        memory.device = None if info.device == abi.KVF_NO_DEVICE else info.device
        memory._gpu = gpu if memory.tier == "pinned" else memory.device
        memory._framework = framework
        return memory

    def _place(self) -> str:
        place = f"{self.tier} memory" if self.tier in ("system", "pinned", "remote") else "a file"
        return (f"in {place}" if self.device is None else f"on cuda:{self.device}") + ", read-only" * self.read_only


class Buffer(Memory):
    """Bytes in system, pinned or device memory. Make one with `Buffer.allocate`, `Buffer.wrap` or `Buffer.borrow`."""

    __slots__ = ()

    @classmethod
    def _describe(cls, raw: Raw) -> abi.kvf_buffer_info:
        return describe(abi.kvf_buffer_info, lib.kvf_buffer_describe, raw)

    @classmethod
    def allocate(
        cls,
        nbytes: int,
        tier: str | None = None,
        *,
        alignment: int = 0,
        numa_node: int | None = None,
        device: object = None,
        context: Context | None = None,
    ) -> "Buffer":
        """Allocates memory, with the options of `kvferry.allocate`. Host memory comes zeroed."""
        tier = _tier_for(tier, device)
        context, options = context_of(context, device, tier), allocate_options(alignment, numa_node)
        arguments = context._open(), u64(nbytes, "nbytes"), TIERS.code(tier, "tier"), byref(options)
        return cls._of(create(lib.kvf_buffer_free, lib.kvf_buffer_allocate, *arguments), context.device)

    @classmethod
    def borrow(
        cls,
        pointer: int,
        nbytes: int,
        *,
        owner: object = None,
        tier: str | None = None,
        read_only: bool = False,
        register: bool = False,
        register_piece_bytes: int = 0,
        device: object = None,
        context: Context | None = None,
    ) -> "Buffer":
        """Borrows memory by its address, and keeps `owner` alive for as long as that memory is in use.

        `tier` is a claim that is checked. `register` pins ordinary host memory while it is borrowed, in pieces of
        `register_piece_bytes` or all at once.
        """
        context = context_of(context, device, "pinned" if register else tier)
        options = _borrow_options(tier, read_only)
        options.flags |= abi.KVF_BORROW_REGISTER if register else 0
        options.register_piece_bytes = u64(register_piece_bytes, "register_piece_bytes")
        arguments = context._open(), u64(pointer, "pointer"), u64(nbytes, "nbytes")
        return cls._of(_borrow(lib.kvf_buffer_free, lib.kvf_buffer_borrow, arguments, options, owner), context.device)

    @classmethod
    def wrap(
        cls, array: object, *, read_only: bool = False, register: bool = False, context: Context | None = None
    ) -> "Buffer":
        """Borrows an array, from its first element to its last, and keeps it alive. `register` is as in `borrow`."""
        view = view_of(array, "array")
        view.require_forward("array")
        return cls._of_view(view, read_only=read_only, register=register, context=context)

    @classmethod
    def _of_view(
        cls, view: View, *, read_only: bool = False, register: bool = False, context: Context | None
    ) -> "Buffer":
        context = context_of(context, None, "pinned" if register else tier_of(view), view.device)
        read_only = read_only or view.read_only
        buffer = cls.borrow(
            view.pointer, view.reach(), owner=view.owner, read_only=read_only, register=register, context=context
        )
        buffer._framework, buffer._open().anchors = view.framework, view.anchors
        return buffer

    @property
    def pointer(self) -> int:
        """A host address, or a device address for device memory."""
        return int(self._describe(self._open()).pointer)

    @property
    def nbytes(self) -> int:
        """The size."""
        return int(self._describe(self._open()).bytes)

    def view(self) -> memoryview:
        """Host memory as bytes, for `numpy.frombuffer` and the like. The view keeps the memory alive."""
        if self.tier == "device":
            raise UnsupportedError("the host cannot address device memory; copy it to a host buffer")
        raw = self._open()
        refuse_moved(raw.anchors)
        info = self._describe(raw)
        window: Any = (ctypes.c_uint8 * info.bytes).from_address(info.pointer)
        window.owner = raw
        view = memoryview(window).cast("B")
        return view.toreadonly() if self.read_only else view

    def _summary(self) -> str:
        return f"of {self.nbytes} bytes {self._place()}"


class Cache(Memory):
    """A layout bound to memory. Make one with `wrap`, `allocate`, `Cache.bind` or `Cache.borrow`."""

    __slots__ = ()

    @classmethod
    def _describe(cls, raw: Raw) -> abi.kvf_cache_info:
        return describe(abi.kvf_cache_info, lib.kvf_cache_describe, raw)

    @classmethod
    def bind(cls, layout: Layout, buffers: Iterable[Buffer], offsets: Iterable[int] | None = None) -> "Cache":
        """Binds a layout to one buffer for each of its own. `offsets` says where the layout starts in each."""
        buffers = items(buffers, "buffers")
        raws = [raw_of(buffer, f"buffers[{index}]", Buffer) for index, buffer in enumerate(buffers)]
        starts = None if offsets is None else numbers(offsets, "offsets")
        if starts is not None and len(starts) != len(raws):
            raise InvalidArgumentError(f"there are {len(starts)} offsets for {len(raws)} buffers")
        arguments = raw_of(layout, "layout", Layout), (c_void_p * len(raws))(*raws), address(starts), len(raws)
        raw = create(lib.kvf_cache_free, lib.kvf_cache_bind, *arguments)
        raw.parts, raw.anchors = raws, distinct(part.anchors for part in raws)
        return Cache._of(raw, buffers[0]._gpu, buffers[0]._framework)

    @classmethod
    def borrow(
        cls,
        layout: Layout,
        pointers: Iterable[int],
        nbytes_each: int,
        *,
        owner: object = None,
        tier: str | None = None,
        read_only: bool = False,
        device: object = None,
        context: Context | None = None,
    ) -> "Cache":
        """Binds a layout to addresses, and keeps `owner` alive for as long as their memory is in use."""
        context, options = context_of(context, device, tier), _borrow_options(tier, read_only)
        table = numbers(pointers, "pointers")
        size = u64(nbytes_each, "nbytes_each")
        arguments = context._open(), raw_of(layout, "layout", Layout), address(table), len(table), size
        return Cache._of(_borrow(lib.kvf_cache_free, lib.kvf_cache_borrow, arguments, options, owner), context.device)

    @property
    def layout(self) -> Layout:
        """Its layout."""
        return Layout._adopt(create(lib.kvf_layout_free, lib.kvf_cache_layout, self._open()))

    @property
    def dtype(self) -> str:
        """The elements' safetensors name, such as "BF16"."""
        return self.layout.dtype

    @property
    def geometry(self) -> Geometry:
        """The extent of every axis."""
        return self.layout.geometry

    @property
    def codec(self) -> str:
        """How it keeps its values: "lossless" for a packed pool, and else "none"."""
        return CODECS.name(self._describe(self._open()).codec)

    def stored_bytes(self, blocks: Iterable[int]) -> list[int]:
        """The room that each block takes, with its headers and rounding. That is its raw size unless it is packed."""
        ids = numbers(blocks, "blocks", "q")
        rooms = (c_uint64 * len(ids))()
        call(lib.kvf_cache_stored_bytes, self._open(), address(ids), len(ids), rooms)
        return list(rooms)

    def locate(self, block: int, layer: int = 0, kv: int = 0) -> int:
        """The address at which a (block, layer, kv) region starts."""
        region = u64(block, "block"), u64(layer, "layer"), u64(kv, "kv")
        return int(fetch(c_void_p, lib.kvf_cache_locate, self._open(), *region))

    def _summary(self) -> str:
        return f"{self.layout._summary()} {self._place()}" + ", packed" * (self.codec != "none")


def allocate(
    axes: str | Layout,
    *,
    like: Cache | Layout | None = None,
    dtype: object = None,
    tier: str | None = None,
    codec: str | None = None,
    budget_bytes: int | None = None,
    alignment: int = 0,
    numa_node: int | None = None,
    device: object = None,
    context: Context | None = None,
    **extents: int,
) -> Cache:
    """Allocates a cache. Host memory comes zeroed.

    Args:
        axes: An axis string, a preset or a Layout. `like`, `dtype` and the extents (`blocks`, `layers`, `kv`,
            `tokens`, `heads`, `dim`) are as for `Layout`.
        tier: "system", "pinned" or "device". The default is "device" if `device` names a GPU, and else "system".
        codec: "lossless" makes a packed pool in host memory, which orders its axes itself. The default is "none".
        budget_bytes: The most memory that a packed pool takes. The default is room for any data. Under a smaller
            budget, a block that finds no room fails alone with NoRoomError, and keeps what it held.
        alignment: A power of two. The default is a page on the host, and 256 bytes on the GPU.
        numa_node: The node to take host memory from. Where the system refuses that, a warning is logged.
        device: The GPU. The default is that of `like`, or else the current one.
    """
    layout, options = layout_of(axes, like, dtype, extents), allocate_options(alignment, numa_node)
    set_packing(options, codec, budget_bytes)
    tier = _tier_for(tier, device)
    context = context_of(context, device, tier, getattr(like, "_gpu", None))
    arguments = context._open(), layout._open(), TIERS.code(tier, "tier"), byref(options)
    raw = create(lib.kvf_cache_free, lib.kvf_cache_allocate, *arguments)
    return Cache._of(raw, context.device)
