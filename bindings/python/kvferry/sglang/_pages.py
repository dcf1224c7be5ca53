"""The arrays through which a host pool's pages reach the store: the pool's own, or a copy of opaque bytes."""

from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import STORAGE_BATCH_SIZE, l3_page_span

from .._errors import InvalidArgumentError, UnsupportedError
from ._planes import Plane

_STAGING_BYTES = 32 << 20


class Pages:
    """A pool of known structure, which the store reads and writes in place.

    Attributes:
        most_at_once: The most pages that one save or load may name.
    """

    def __init__(self, pool: Any, planes: Sequence[Plane]) -> None:
        self.planes = planes
        self.most_at_once: int = STORAGE_BATCH_SIZE
        self._pool = pool
        self._span: int = l3_page_span(pool)

    def numbers_of(self, slots: Any, count: int) -> list[int]:
        """The pages that SGLang names by listing each of their tokens' slots."""
        if slots is None or slots.numel() != count * self._span:
            given = 0 if slots is None else slots.numel()
            raise InvalidArgumentError(f"SGLang gave {given} slots for {count} pages of {self._span}")
        rows = slots.reshape(count, self._span).cpu()
        pages = rows[:, :1] // self._span
        if not torch.equal(rows, (pages * self._span + torch.arange(self._span)).to(rows.dtype)):
            raise InvalidArgumentError(f"SGLang gave slots that are not whole pages of {self._span}")
        numbers: list[int] = pages.flatten().tolist()
        return numbers

    def blocks_to_save(self, pages: Sequence[int]) -> Sequence[int]:
        return pages

    def blocks_to_load(self, pages: Sequence[int]) -> Sequence[int]:
        return pages

    def finish_load(self, pages: Sequence[int]) -> None:
        """Takes the leading pages of a load that arrived. Here they are in place already."""


class OpaquePages(Pages):
    """A pool of unknown structure, whose pages it copies out and in itself.

    SGLang saves on one thread and loads on another, so each direction has half of the staging.
    """

    def __init__(self, pool: Any, is_replicated: bool) -> None:
        try:
            page = pool.get_data_page(0, flat=True)
        except (NotImplementedError, ValueError) as error:
            raise UnsupportedError(
                f"SGLang's {type(pool).__name__} cannot give its pages to a storage back end ({error}); "
                "choose another --kv-cache-dtype or --hicache-mem-layout, or leave out --hicache-storage-backend"
            ) from error
        half = max(1, min(STORAGE_BATCH_SIZE, _STAGING_BYTES // page.nbytes))
        self._staging = torch.zeros(2 * half, page.numel(), dtype=page.dtype)
        # The store packs BF16, and takes all else as bytes.
        array = self._staging if page.dtype == torch.bfloat16 else self._staging.view(torch.uint8)
        super().__init__(pool, [Plane("page", array, "block dim", 1 if is_replicated else None)])
        self.most_at_once = half

    def blocks_to_save(self, pages: Sequence[int]) -> Sequence[int]:
        blocks = range(self.most_at_once, self.most_at_once + len(pages))
        for block, page in zip(blocks, pages, strict=True):
            self._staging[block] = self._pool.get_data_page(page * self._span, flat=True)
        return blocks

    def blocks_to_load(self, pages: Sequence[int]) -> Sequence[int]:
        return range(len(pages))

    def finish_load(self, pages: Sequence[int]) -> None:
        for block, page in enumerate(pages):
            self._pool.set_from_flat_data_page(page * self._span, self._staging[block])
