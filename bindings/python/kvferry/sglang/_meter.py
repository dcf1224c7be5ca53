"""Collects the samples of SGLang's storage histograms."""

from collections import deque
from typing import Any

from sglang.srt.observability.metrics_collector import StorageMetrics

# Without --enable-metrics, nobody takes them.
_MOST_SAMPLES = 4096


class Meter:
    """The storage threads record, and the scheduler's takes."""

    def __init__(self) -> None:
        self._samples: deque[tuple[bool, int, float]] = deque(maxlen=_MOST_SAMPLES)

    def record(self, is_save: bool, pages: int, moved_bytes: int, seconds: float) -> None:
        if pages:
            self._samples.append((is_save, pages, moved_bytes / seconds / 1e9))

    def take(self) -> Any:
        """The pages and the GB/s of each save and load since the last call."""
        metrics = StorageMetrics()
        while self._samples:
            is_save, pages, speed = self._samples.popleft()
            (metrics.backup_pgs if is_save else metrics.prefetch_pgs).append(pages)
            (metrics.backup_bandwidth if is_save else metrics.prefetch_bandwidth).append(speed)
        return metrics
