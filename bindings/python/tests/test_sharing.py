"""Exports, imports and events. Agents need NIXL, which KVFERRY_NIXL_LIB names."""

import os
import subprocess
import sys

import kvferry as kf
import numpy as np
import pytest
from support import AXES, SHAPE, contents, numbered, stored

IMPORTER = """
import sys
import kvferry as kf
data, event, *fds = sys.argv[1:]
cache = kf.import_cache(bytes.fromhex(data), map(int, fds))
if event:
    kf.Event(bytes.fromhex(event)).wait_stream()
kf.copy(cache, cache, [0], [5]).wait()
"""


def test_another_process_writes_an_exported_cache(tier):
    source, event = kf.wrap(numbered(), AXES), None
    cache = (kf.allocate if tier == "device" else kf.allocate_shared)("universal", like=source, tier=tier)
    filling = kf.copy(source, cache, range(6), range(6))
    if tier == "device":
        (event := kf.Event()).record()
    else:
        filling.wait()
    with kf.export_cache(cache, writable=True) as export:
        assert f"{len(export.data)} bytes" in repr(export)
        arguments = export.data.hex(), event.data.hex() if event else "", *map(str, export.fds)
        subprocess.run([sys.executable, "-c", IMPORTER, *arguments], pass_fds=export.fds, check=True, timeout=60)
    np.testing.assert_array_equal(contents(cache), numbered()[[0, 1, 2, 3, 4, 0]])


def test_an_export_is_read_only_unless_asked_and_is_checked():
    with kf.export_cache(kf.allocate_shared("block dim", dtype="U8", blocks=2, dim=8)) as export:
        imported = kf.import_cache(export.data, export.fds)
        with pytest.raises(kf.Error):
            kf.import_cache(export.data[:-1], export.fds)
        with pytest.raises(kf.InvalidArgumentError, match="data is"):
            kf.import_cache(export.data.hex(), export.fds)
    assert imported.read_only
    with pytest.raises(kf.Error, match="read-only"):
        kf.fill(imported)


@pytest.mark.skipif(not os.environ.get("KVFERRY_NIXL_LIB"), reason="KVFERRY_NIXL_LIB is not set")
def test_agents_move_blocks_and_notify():
    with kf.Agent("lo") as server, kf.Agent("lo", timeout=20) as client:
        with kf.export_cache(stored(numbered(), "system"), agent=server) as export:
            remote = kf.import_cache(export.data, agent=client)
        with pytest.raises(kf.TimeoutError):
            server.receive(0.06)
        target = np.zeros(SHAPE, np.int32)
        transfer = kf.copy(remote, kf.wrap(target, AXES), [4], [0])
        kf.notify(remote, b"took\0it", after=transfer)
        assert server.receive(20) == kf.Notification(b"took\0it", True)
        assert remote.tier == "remote"
        np.testing.assert_array_equal(target[0], numbered()[4])
