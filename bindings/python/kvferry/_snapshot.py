"""Snapshots of a context's counters, and their text for Prometheus."""

import math
from collections.abc import Iterable
from ctypes import c_size_t, c_void_p, create_string_buffer
from dataclasses import dataclass

from . import _abi as abi
from ._handles import Handle, raw_of
from ._library import fetch, lib
from ._values import ROUTES, items


@dataclass(frozen=True)
class Sample:
    """One figure of a `Snapshot`.

    `route` is None for a figure of the whole context, and `direction` for one of a whole route. In a histogram, `value`
    counts the transfers that took `bound` seconds at most, and the last bound is infinite.
    """

    name: str
    route: str | None
    direction: str | None
    bound: float | None
    value: int


def _convert(raw: abi.kvf_sample) -> Sample:
    route = ROUTES.name(raw.route) if raw.route else None
    bound = math.inf if raw.bound_ns == abi.KVF_FOREVER else raw.bound_ns / 1e9
    return Sample(raw.name.decode(), route, raw.direction.decode() or None, bound or None, raw.value)


class Snapshot(Handle):
    """All of a context's figures at one time, from `Context.snapshot`."""

    __slots__ = ("name",)
    name: str

    def samples(self) -> list[Sample]:
        """Every figure. Routes and directions that the context had never taken are left out."""
        raw = self._open()
        found = (abi.kvf_sample * fetch(c_size_t, lib.kvf_snapshot_list, raw, None, 0))()
        fetch(c_size_t, lib.kvf_snapshot_list, raw, found, len(found))
        return [_convert(each) for each in found]

    def _summary(self) -> str:
        return repr(self.name)


def prometheus_text(snapshots: Snapshot | Iterable[Snapshot]) -> str:
    """Renders one snapshot or several as one page. The name of each is its label "context", so names must differ."""
    given = [snapshots] if isinstance(snapshots, Snapshot) else items(snapshots, "snapshots")
    raws = [raw_of(each, f"snapshots[{index}]", Snapshot) for index, each in enumerate(given)]
    handles = (c_void_p * len(raws))(*(raw.value for raw in raws))
    text = create_string_buffer(fetch(c_size_t, lib.kvf_snapshot_render, handles, len(raws), None, 0) + 1)
    fetch(c_size_t, lib.kvf_snapshot_render, handles, len(raws), text, len(text))
    return text.value.decode()
