"""How far the store can take a request, with holds on the blocks that it then needs."""

from typing import NamedTuple

from vllm.v1.request import Request

from .._hold import Hold
from ._adapters import Adapter
from ._groups import Group


class Held(NamedTuple):
    """The blocks that one group needs. The hold may have further keys after these."""

    group: Group
    keys: list[bytes]
    hold: Hold


class Hit:
    """The longest that ends by token `limit`, after the `start` tokens that the engine has. It may be empty."""

    def __init__(self, groups: list[Group], request: Request, adapter: Adapter, start: int, limit: int) -> None:
        self._request, self._adapter = request, adapter
        self._alignment: int = groups[0].manager.scheduler_block_size
        self.start, self.end = start, max(start, self._aligned(limit))
        holds: dict[Group, Hold] = {}
        for group in groups:
            if group.is_prefix and self.tokens:
                holds[group] = group.binding.hold(self._needed_keys(group), in_memory=True)
                self.end = self._end_after(group, holds[group].count)
        windows = [group for group in groups if not group.is_prefix]
        if windows and self.tokens:
            self._shorten_to_whole_windows(windows)
        for group in windows:
            if self.tokens:
                holds[group] = group.binding.hold(self._needed_keys(group), in_memory=True)
                # Another process may have evicted a block this moment.
                if not all(holds[group].held):
                    self.end = start
        self.held = [Held(group, self._needed_keys(group), hold) for group, hold in holds.items() if self.tokens]

    @property
    def tokens(self) -> int:
        return self.end - self.start

    def raw_bytes(self) -> int:
        return sum(len(keys) * group.block_bytes for group, keys, _ in self.held)

    def limit_in_memory(self) -> int:
        """Its end if all its blocks are in the memory tier. Otherwise no hit in memory ends after the result."""
        limit = self.end
        for group, keys, hold in self.held:
            if (count := hold.count_in_memory()) < len(keys):
                limit = min(limit, self._end_after(group, count) if group.is_prefix else self.end - self._alignment)
        return limit

    def _aligned(self, tokens: int) -> int:
        return tokens - tokens % self._alignment

    def _end_after(self, group: Group, blocks: int) -> int:
        return self._aligned(self.start + blocks * group.block_tokens)

    def _needed_keys(self, group: Group) -> list[bytes]:
        return group.keys(self._request, self._adapter, group.needed(self.start, self.end))

    def _shorten_to_whole_windows(self, groups: list[Group]) -> None:
        """A sliding window or a state is stored only at some places of a prompt."""
        stored = {}
        for group in groups:
            positions = range(self.start // group.block_tokens, self.end // group.block_tokens)
            found = group.binding.contains(group.keys(self._request, self._adapter, positions))
            stored[group] = bytes(positions.start) + bytes(found)

        def has_window(group: Group) -> bool:
            needed = group.needed(self.start, self.end)
            return stored[group].find(False, needed.start, needed.stop) < 0

        while self.tokens and not all(map(has_window, groups)):
            self.end -= self._alignment
