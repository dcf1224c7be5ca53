"""Snapshots, with the parser of Prometheus's own client as the oracle for their text."""

import math

import kvferry as kf
import pytest
from support import AXES, numbered

BLOCK_BYTES = numbered()[0].nbytes


def parse(text):
    parser = pytest.importorskip("prometheus_client.parser")
    return list(parser.text_string_to_metric_families(text))


def used_context(copies):
    context, cache = kf.Context(), kf.wrap(numbered(), AXES)
    for _ in range(copies):
        kf.copy(cache, cache, [0], [1], context=context).wait()
    return context


def test_a_snapshot_keeps_its_figures_and_agrees_with_the_counters():
    context = used_context(3)
    snapshot, counters = context.snapshot("host"), context.counters()
    kf.fill(kf.wrap(numbered(), AXES), context=context).wait()
    context.close()
    samples = snapshot.samples()
    assert {name: sum(each.value for each in samples if each.name == name) for name in counters} == counters
    assert kf.Sample("arrived_bytes", "cpu", "host_to_host", None, 3 * BLOCK_BYTES) in samples
    assert kf.Sample("running_bucket", "cpu", "host_to_host", math.inf, 3) in samples
    assert kf.Sample("staging_peak_bytes", None, None, None, 0) in samples
    assert snapshot.name == "host" and "host" in repr(snapshot)


def test_the_text_holds_every_figure_of_several_contexts():
    snapshots = [used_context(count).snapshot(f"gpu{count}") for count in (1, 2)]
    families = parse(kf.prometheus_text(snapshots))
    # A metric whose lines were not together would come twice, or with no type.
    assert len({family.name for family in families}) == len(families)
    assert {family.type for family in families} == {"counter", "gauge", "histogram"}
    assert all(family.documentation for family in families)
    for count, snapshot in enumerate(snapshots, 1):
        lines = [line for family in families for line in family.samples if line.labels["context"] == snapshot.name]
        values = {(line.name, line.labels.get("le")): line.value for line in lines}
        samples = {(each.name, each.bound): each.value for each in snapshot.samples()}
        # Each of the two histograms gains a count.
        assert len(lines) == len(values) == len(samples) + 2
        assert values["kvferry_arrived_bytes_total", None] == count * BLOCK_BYTES
        assert values["kvferry_transfer_seconds_total", None] == pytest.approx(samples["nanoseconds", None] / 1e9)
        for phase in "queued", "running":
            name = f"kvferry_{phase}_seconds"
            buckets = [(float(le), value) for (line, le), value in values.items() if line == f"{name}_bucket"]
            assert buckets == [(bound, value) for (each, bound), value in samples.items() if each == f"{phase}_bucket"]
            assert buckets == sorted(buckets) and values[f"{name}_bucket", "+Inf"] == count
            assert values[f"{name}_count", None] == count
            assert values[f"{name}_sum", None] == pytest.approx(samples[f"{phase}_nanoseconds", None] / 1e9)


@pytest.mark.parametrize("name", ["", 'a",route="x"} 1\nevil 2', "C:\\new\\", "é\u2028名\r\t# {},=", "n" * 256])
def test_a_name_stays_text(name):
    families = parse(kf.prometheus_text(used_context(1).snapshot(name)))
    assert {line.labels["context"] for family in families for line in family.samples} == {name}
    assert all(family.name.startswith("kvferry_") for family in families)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda context: context.snapshot("n" * 257), "257 bytes"),
        (lambda context: context.snapshot("a\0b"), "no NUL"),
        (lambda context: context.snapshot(0), "name is 0"),
        (lambda context: kf.prometheus_text([context.snapshot(), context.snapshot()]), "name them apart"),
        (lambda context: kf.prometheus_text([context]), r"snapshots\[0\] is of type Context"),
    ],
)
def test_refusals(call, words):
    with pytest.raises(kf.InvalidArgumentError, match=words):
        call(kf.Context())
