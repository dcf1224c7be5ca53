"""The connector's figures, in vLLM's log line and in its /metrics."""

from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

COUNTS = {
    "lookup_tokens": "Prompt tokens that the engine's own cache lacked.",
    "hit_tokens": "Tokens that were found in the store.",
    "disk_hit_tokens": "Tokens of hits that needed the disk.",
    "loaded_bytes": "Bytes that were loaded into the engine's cache, on all ranks.",
    "saved_bytes": "Bytes that were saved from the engine's cache, on all ranks.",
    "failed_loads": "Loads that failed, so that their request was recomputed, counted by each rank.",
    "failed_saves": "Saves that did not store all their blocks, counted by each rank.",
    "failed_lookups": "Look-ups that gave less than the store had: it was busy, or the disk was late or damaged.",
}
LATENCIES = {
    "load_seconds": "How long a load from the memory tier took on one rank.",
    "save_seconds": "How long a save into the memory tier took on one rank.",
    "disk_read_seconds": "How long a request waited for its blocks to come from the disk.",
}
# The store's own figures, which are those of all its processes.
LEVELS = {
    "packing_ratio": "The stored blocks' raw bytes over the room that they take.",
    "keys": "Blocks in the store.",
    "memory_used_bytes": "Bytes in use of the store's memory budget.",
    "disk_used_bytes": "Bytes in use of the store's disk budget.",
    "evictions": "Blocks that the store has evicted from their last tier.",
    "damaged_keys": "Blocks that the store has dropped as damaged.",
    "disk_errors": "Failed reads, writes and flushes of the store's disk.",
}
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)


@dataclass
class Stats(KVConnectorStats):
    """What has happened since the last were taken, by name. vLLM sends `data` to its front end."""

    data: dict[str, Any] = field(default_factory=dict)

    def count(self, name: str, amount: int = 1) -> None:
        self.data[name] = self.data.get(name, 0) + amount

    def time(self, name: str, seconds: float) -> None:
        self.data.setdefault(name, []).append(seconds)

    def take(self) -> "Stats | None":
        taken, self.data = self.data, {}
        return Stats(taken) if taken else None

    def reset(self) -> None:
        self.data = {}

    def is_empty(self) -> bool:
        return not self.data

    def aggregate(self, other: "Stats") -> "Stats":
        joined = dict(self.data)
        for name, value in other.data.items():
            joined[name] = value if name in LEVELS or name not in joined else joined[name] + value
        return Stats(joined)

    def reduce(self) -> dict[str, int | float]:
        shown = {name: self.data[name] for name in COUNTS if self.data.get(name)}
        for name in LATENCIES:
            if times := self.data.get(name):
                shown[f"mean_{name}"] = round(sum(times) / len(times), 4)
        shown |= {name: round(self.data[name], 3) for name in LEVELS if self.data.get(name)}
        return {f"kvferry_{name}": value for name, value in shown.items()}


class PrometheusMetrics(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._metrics: dict[str, dict[int, Any]] = {}
        self._add(COUNTS, self._counter_cls)
        self._add(LATENCIES, self._histogram_cls, buckets=_BUCKETS)
        self._add(LEVELS, self._gauge_cls, multiprocess_mode="mostrecent")

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for name, value in transfer_stats_data.items():
            metric = self._metrics[name][engine_idx]
            if name in COUNTS:
                metric.inc(value)
            elif name in LEVELS:
                metric.set(value)
            else:
                for seconds in value:
                    metric.observe(seconds)

    def _add(self, meanings: dict[str, str], kind: Any, **options: object) -> None:
        for name, meaning in meanings.items():
            metric = kind(name=f"vllm:kvferry_{name}", documentation=meaning, labelnames=self._labelnames, **options)
            self._metrics[name] = {
                engine: metric.labels(*values) for engine, values in self.per_engine_labelvalues.items()
            }
