"""The scheduler's side of the checks of the weights, which all ranks must pass before any of them saves a block.

One rank's changed tensor changes the blocks of the ranks after it, whose own weights are as they were.
"""

from typing import NamedTuple


class Outcome(NamedTuple):
    """Of a check that found changed weights. It is clean if the engine has no block from before the change."""

    is_clean: bool


class _Pending(NamedTuple):
    is_clean: bool
    versions: dict[int, int]


class Checks:
    """Numbers the checks, and gathers their results.

    Attributes:
        versions: By rank, the version of the weights that the last check found.
        passed: The number of that check.
    """

    def __init__(self, ranks: list[int]) -> None:
        self.versions = dict.fromkeys(ranks, 0)
        self.passed = self._started = 0
        self._pending: dict[int, _Pending] = {}

    def start(self, is_clean: bool) -> int:
        self._started += 1
        self._pending[self._started] = _Pending(is_clean, {})
        return self._started

    def note(self, number: int, rank: int, version: int) -> Outcome | None:
        """Takes one rank's result. Gives an outcome if it was the last, and the weights have changed."""
        pending = self._pending.get(number)
        if pending is None:
            return None
        pending.versions[rank] = version
        if len(pending.versions) < len(self.versions):
            return None
        # A check at a reset overtakes those whose reports are on their way.
        self._pending = {later: each for later, each in self._pending.items() if later > number}
        has_changed = pending.versions != self.versions
        self.versions, self.passed = pending.versions, number
        return Outcome(pending.is_clean) if has_changed else None
