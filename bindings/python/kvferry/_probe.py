"""Fills blocks, verifies them, and sums them."""

import itertools
import threading
from collections.abc import Callable, Generator, Iterable
from ctypes import byref, c_uint64, c_void_p, cast
from typing import TYPE_CHECKING, Any, TypedDict

from . import _abi as abi
from ._anchors import refuse_moved
from ._library import call, lib, sized
from ._memory import Cache
from ._side import Ids, Uses, select
from ._transfer import Ordering, Transfer, TransferOptions, place, start
from ._values import PATTERNS, instance, refuse_options, u64

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Selection(TypedDict, total=False):
    """The parts of the blocks that take part, as for one side of a `Copy`."""

    slots: Ids
    layers: range | None
    kv: range | None
    heads: range | None
    tokens: range | None
    tags: Iterable[int] | None


class FillOptions(Selection, TransferOptions, total=False):
    """The options of `fill`."""


class ScanOptions(Selection, Ordering, total=False):
    """The options of `verify` and `checksum`."""


def _select(cache: Cache, blocks: Ids, options: Any, known: Any, uses: Uses) -> abi.kvf_side:
    if blocks is None and options.get("slots") is None:
        blocks = range(instance(cache, "cache", Cache).geometry.blocks)
    side = select(cache, blocks, options, "", uses)
    refuse_options(options, known.__annotations__)
    return side


def _listen(caught: list[BaseException]) -> Generator[int, object, None]:
    """Gives 0 each time that it is resumed, which runs Python's signal handlers, and 1 once one of them has raised.

    A function would not do: a handler can run before its first line, and ctypes would then drop the exception.
    """
    try:
        for _ in itertools.repeat(None):
            yield 0
    except GeneratorExit:
        raise
    except BaseException as raised:
        caught.append(raised)
    while True:
        yield 1


def _scan(function: Callable[..., int], inputs: Iterable[object], *outputs: object) -> None:
    """Calls a function that takes a kvf_scan_options, so that Ctrl-C stops it."""
    if threading.current_thread() is not threading.main_thread():
        return call(function, *inputs, None, *outputs)
    caught: list[BaseException] = []
    next(listener := _listen(caught))
    callback = abi.kvf_interrupt_callback(listener.send)
    try:
        call(function, *inputs, byref(sized(abi.kvf_scan_options, interrupt=cast(callback, c_void_p))), *outputs)
    finally:
        if caught:
            raise caught.pop() from None


def fill(
    cache: Cache, blocks: Ids = None, pattern: str = "constant", value: int = 0, **options: "Unpack[FillOptions]"
) -> Transfer:
    """Starts filling blocks (by default all), or their `layers`, `kv`, `heads` and `tokens` ranges.

    Args:
        pattern: "constant", where `value` is the byte; "sequence", which is `(block + layer + offset) % 256`; or
            "random", where `value` is the seed and each byte depends on its logical coordinates alone.
        options: Also those of `submit`.
    """
    uses = Uses()
    rest: Any = options
    side = _select(cache, blocks, rest, TransferOptions, uses)
    arguments = byref(side), PATTERNS.code(pattern, "pattern"), u64(value, "value")
    return start(lib.kvf_blocks_fill, arguments, (cache,), (side.id_count,), uses.lent, {0: uses.anchors}, **rest)


def verify(
    cache: Cache, blocks: Ids = None, pattern: str = "constant", value: int = 0, **options: "Unpack[ScanOptions]"
) -> None:
    """Checks blocks against a pattern of `fill`, and waits. CorruptError names the first wrong coordinate."""
    uses = Uses()
    rest: Any = options
    side = _select(cache, blocks, rest, Ordering, uses)
    refuse_moved(*uses.anchors)
    context, order, stream = place((cache,), **rest)
    arguments = byref(side), PATTERNS.code(pattern, "pattern"), u64(value, "value")
    _scan(lib.kvf_blocks_verify, (context._open(), *arguments, order, stream))


def checksum(cache: Cache, blocks: Ids = None, **options: "Unpack[ScanOptions]") -> list[int]:
    """Gives a 64-bit checksum of each block (by default all), or of its ranges, and waits for it.

    The value is the same in every layout, tier and block id.
    """
    uses = Uses()
    rest: Any = options
    side = _select(cache, blocks, rest, Ordering, uses)
    refuse_moved(*uses.anchors)
    context, order, stream = place((cache,), **rest)
    sums = (c_uint64 * side.id_count)()
    _scan(lib.kvf_blocks_checksum, (context._open(), byref(side), order, stream), sums)
    return list(sums)
