"""Block files: a cache on disk that proves each block that it returns."""

import contextlib
from collections.abc import Iterable
from ctypes import byref
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from . import _abi as abi
from ._context import held_transfers
from ._errors import Error
from ._handles import create, raw_of
from ._layout import Layout, layout_of
from ._library import call, describe, lib, sized, wait
from ._memory import Cache
from ._process import Process
from ._transfer import Transfer, TransferOptions, start
from ._values import Names, Path, address, file_name, i32, integer, numbers, optional_text, span, u64

if TYPE_CHECKING:
    from typing_extensions import Unpack

_STATES = Names("KVF_BLOCK_")


class BlockEntry(NamedTuple):
    """What a file's table says of one block. `state` is "empty", "complete", "incomplete" or "damaged"."""

    block: int
    state: str
    tag: int | None


class File(Cache):
    """A cache in a file, from `create_file` or `open_file`. Leaving its `with` flushes and closes it."""

    __slots__ = ()

    @classmethod
    def from_descriptor(cls, file: int | IO[Any], layout: Layout, offset: int = 0) -> "File":
        """Makes a cache in the caller's own file: plain bytes where `layout` puts them, with no verification."""
        descriptor = i32(file.fileno() if hasattr(file, "fileno") else file, "file")
        arguments = descriptor, u64(offset, "offset"), raw_of(layout, "layout", Layout)
        return cls._of(create(lib.kvf_cache_free, lib.kvf_file_from_descriptor, *arguments), None)

    @property
    def identity(self) -> str:
        """What the blocks are good for, as it was given at creation."""
        raw = self._open()
        return str(describe(abi.kvf_file_info, lib.kvf_file_describe, raw).identity.decode())

    @property
    def part_layers(self) -> int:
        """Layers in a part, which is the least that can be written."""
        return int(describe(abi.kvf_file_info, lib.kvf_file_describe, self._open()).part_layers)

    @property
    def part_heads(self) -> int:
        """Heads in a part."""
        return int(describe(abi.kvf_file_info, lib.kvf_file_describe, self._open()).part_heads)

    def entries(self, blocks: range | None = None) -> list[BlockEntry]:
        """Says what blocks (by default all) hold, without reading payloads."""
        total = self.geometry.blocks
        wanted = span(range(total) if blocks is None else blocks, "blocks")
        found = (abi.kvf_block_entry * integer(wanted.count, "the number of blocks", 0, total))()
        call(lib.kvf_file_list, self._open(), wanted.start, found, len(found))
        return [
            BlockEntry(block, _STATES.name(entry.state), entry.tag if entry.has_tag else None)
            for block, entry in enumerate(found, wanted.start)
        ]

    def discard(self, blocks: Iterable[int]) -> None:
        """Makes blocks empty."""
        ids = numbers(blocks, "blocks", "q")
        call(lib.kvf_file_discard, self._open(), address(ids), len(ids))

    def flush(self) -> None:
        """Makes every write and discard that has ended last through a power cut."""
        call(lib.kvf_file_flush, self._open())

    def start_flush(self, **options: "Unpack[TransferOptions]") -> Transfer:
        """Starts a `flush` as a transfer, with the options of `submit`. It covers the write that `after` names."""
        return start(lib.kvf_file_start_flush, (self._open(),), (self,), (1,), **options)

    def close(self, timeout: float | None = None) -> None:
        """Waits for transfers in flight, flushes, and lets another handle write. After TimeoutError, call it again."""
        raw = self._raw
        try:
            if raw is not None and raw.process is Process.current:
                wait(lib.kvf_file_close, raw, timeout=timeout)
        except Error as error:
            if error.status not in (abi.KVF_ERROR_TIMEOUT, abi.KVF_ERROR_INVALID_ARGUMENT):
                self._raw = None
            raise
        self._raw = None

    def __exit__(self, *exception: object) -> None:
        # Nobody is left to let these stages go, so the close would wait for ever.
        for transfer in list(held_transfers.values()):
            if any(memory is self for memory in (*transfer._memories, *transfer._delayed)):
                transfer._abandon()
        with contextlib.nullcontext() if exception[0] is None else contextlib.suppress(Error):
            self.close()


def create_file(
    path: Path,
    *,
    like: Cache | Layout | None = None,
    dtype: object = None,
    identity: str | None = None,
    part_layers: int = 0,
    part_heads: int = 0,
    overwrite: bool = False,
    buffered: bool = False,
    **extents: int,
) -> File:
    """Creates a block file, and reserves all its space.

    Args:
        like, dtype, extents: The dtype and geometry, as for `allocate`.
        identity: What the blocks are good for, such as a model and its revision.
        part_layers, part_heads: The size of a part, which is the least that can be written. 0 is the whole axis.
        overwrite: Replaces a file that exists.
        buffered: Goes through the page cache, not around it.
    """
    layout = layout_of("operational", like, dtype, extents)
    options = sized(
        abi.kvf_file_create_options,
        identity=optional_text(identity, "identity"),
        part_layers=u64(part_layers, "part_layers"),
        part_heads=u64(part_heads, "part_heads"),
        flags=(abi.KVF_FILE_OVERWRITE if overwrite else 0) | (abi.KVF_FILE_BUFFERED if buffered else 0),
    )
    raw = create(lib.kvf_cache_free, lib.kvf_file_create, file_name(path), layout._open(), byref(options))
    return File._of(raw, None)


def open_file(path: Path, *, identity: str | None = None, read_only: bool = False, buffered: bool = False) -> File:
    """Opens a block file. It is refused if `identity` is not the file's, or if another handle may write too."""
    flags = (abi.KVF_FILE_READ_ONLY if read_only else 0) | (abi.KVF_FILE_BUFFERED if buffered else 0)
    options = sized(abi.kvf_file_open_options, identity=optional_text(identity, "identity"), flags=flags)
    return File._of(create(lib.kvf_cache_free, lib.kvf_file_open, file_name(path), byref(options)), None)
