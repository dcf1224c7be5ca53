"""What the scheduler and its workers tell each other."""

from dataclasses import dataclass, field
from typing import NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata, KVConnectorWorkerMetadata

from ._adapters import Adapter
from ._spaces import Shape


@dataclass(frozen=True)
class Description:
    """One rank, at the start. `shapes` has its caches by group and name."""

    rank: int
    stage: int
    host: str
    options: str
    shapes: dict[int, dict[str, Shape]]


class Move(NamedTuple):
    group: int
    keys: list[bytes]
    blocks: list[int]


class Job(NamedTuple):
    """One request's load, or one of its saves. A load without moves fails."""

    adapter: Adapter
    moves: list[Move]


@dataclass
class Orders(KVConnectorMetadata):
    """From the scheduler, with each step.

    Attributes:
        versions: By rank, the version of the weights that the identity stands for.
        check: The number of a check of the weights to start. Loads come with one.
        is_idle: The step computes no token.
    """

    identity: str
    versions: dict[int, int]
    check: int | None = None
    loads: dict[str, Job] = field(default_factory=dict)
    saves: dict[int, Job] = field(default_factory=dict)
    is_idle: bool = False


@dataclass
class Report(KVConnectorWorkerMetadata):
    """From one or more ranks.

    Attributes:
        checks: Those that have ended, as (number, rank, version).
        saves: The numbers of those that have ended.
        refused_saves: Those of them whose adapter was not the one that the rank had loaded.
    """

    checks: list[tuple[int, int, int]] = field(default_factory=list)
    saves: list[int] = field(default_factory=list)
    refused_saves: list[int] = field(default_factory=list)

    def aggregate(self, other: "Report") -> "Report":
        return Report(self.checks + other.checks, self.saves + other.saves, self.refused_saves + other.refused_saves)
