"""One host pool, bound to its space of the store."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .._binding import Binding
from .._context import default_context
from .._memory import Cache
from .._store import Store
from .._wrap import wrap
from ._moves import Mover
from ._pages import Pages
from ._ranks import Share

# One step takes at most this fraction of the memory tier. A put that overflows it would wait for the disk, and a
# prefetch would find no room.
_STEPS_IN_MEMORY = 8


def wrap_planes(pages: Pages) -> dict[str, Cache]:
    # SGLang pins its pools, but only the CPU touches them here. As "system" memory of a context with no GPU, they take
    # none of the GPU's memory, which SGLang has budgeted by now, and the store's memory is not pinned.
    context = default_context("cpu")
    return {plane.name: wrap(plane.array, plane.axes, tier="system", context=context) for plane in pages.planes}


class PoolSpace:
    """The keys of one pool.

    Attributes:
        page_bytes: What this rank has of one page.
        saves: False if another rank saves the same bytes.
    """

    def __init__(
        self, store: Store, mover: Mover, pages: Pages, caches: Mapping[str, Cache], identity: str, share: Share
    ) -> None:
        self._mover, self._pages = mover, pages
        self.saves = share.saves
        self.page_bytes: int = sum(plane.array.nbytes // caches[plane.name].geometry.blocks for plane in pages.planes)

        def bind(prefix: bool) -> Binding:
            return store.bind(
                caches,
                identity=identity,
                heads=share.heads,
                total_heads=share.total_heads,
                layers=share.layers,
                total_layers=share.total_layers,
                prefix=prefix,
            )

        # Only a call says whether its pages are a prefix, or a window or a state that is of use on its own.
        self._chains, self._singles = bind(prefix=True), bind(prefix=False)
        fitting = int(store.stats()["memory_budget_bytes"]) // (_STEPS_IN_MEMORY * self.page_bytes * share.parts)
        self._step = max(1, min(pages.most_at_once, fitting))

    @property
    def id(self) -> str:
        return self._chains.space

    def match(self, keys: Sequence[bytes]) -> int:
        return self._chains.match(keys)

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return self._singles.contains(keys)

    def save(self, keys: Sequence[bytes], slots: Any, is_chain: bool) -> int:
        """Returns how many leading pages are stored."""
        binding = self._chains if is_chain else self._singles
        done = 0
        for step_keys, pages in self._steps(keys, slots):
            count = self._mover.save(binding, step_keys, self._pages.blocks_to_save(pages))
            done += count
            if count < len(pages):
                break
        return done

    def load(self, keys: Sequence[bytes], slots: Any, is_chain: bool) -> int:
        """Returns how many leading pages arrived."""
        binding = self._chains if is_chain else self._singles
        deadline, done = self._mover.deadline(), 0
        for step_keys, pages in self._steps(keys, slots):
            count = self._mover.load(binding, step_keys, self._pages.blocks_to_load(pages), deadline)
            self._pages.finish_load(pages[:count])
            done += count
            if count < len(pages):
                break
        return done

    def keep_order(self, keys: Sequence[bytes]) -> None:
        """Makes the head of a prefix newer than its tail, so that the tail is evicted first."""
        self._chains.hold(keys).close()

    def _steps(self, keys: Sequence[bytes], slots: Any) -> Iterator[tuple[Sequence[bytes], list[int]]]:
        pages = self._pages.numbers_of(slots, len(keys))
        for start in range(0, len(keys), self._step):
            yield keys[start : start + self._step], pages[start : start + self._step]
