"""Ctrl-C stops a checksum or a verify."""

import os
import signal
import threading

import kvferry as kf
import pytest


@pytest.mark.parametrize("scan", [kf.checksum, kf.verify])
def test_ctrl_c_stops_a_scan(scan):
    cache = kf.allocate("universal", dtype="U8", tokens=64, dim=1 << 20)
    with kf.Context(threads=1) as context:
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
                # 1 TiB of reading.
                scan(cache, [0] * 16384, context=context)
        finally:
            signal.signal(signal.SIGINT, previous)
        context.drain(0)
        assert context.counter("bytes") == 0, "the scan ran to its end"
        kf.verify(cache, context=context)
