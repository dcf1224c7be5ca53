"""Decides how many pages of a prefix a pool can restore, under each of SGLang's hit policies."""

from collections.abc import Sequence


def ends_of_prefix(present: Sequence[bool], block: int = 1) -> list[int]:
    """For a pool that needs every page, or the last page of every `block`."""
    ends = []
    for end in range(block, len(present) + 1, block):
        if not present[end - 1]:
            break
        ends.append(end)
    return ends


def ends_of_window(present: Sequence[bool], window: int) -> list[int]:
    """For a pool that needs only the last `window` pages, as a sliding window or Mamba's state does."""
    ends, run = [], 0
    for end, is_present in enumerate(present, 1):
        run = run + 1 if is_present else 0
        if run >= min(window, end):
            ends.append(end)
    return ends
