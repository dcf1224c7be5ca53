"""Things that go wrong. Each context manager holds for its process, and for those that are forked inside it."""

import contextlib
import resource
from unittest import mock

import kvferry as kf


def spoiled_loads():
    """The first page of each load arrives wrong."""
    from kvferry.sglang._pages import Pages

    def finish_load(self, pages):
        for plane in self.planes:
            plane.array.select(plane.axes.split().index("block"), pages[0]).zero_()

    return mock.patch.object(Pages, "finish_load", finish_load)


@contextlib.contextmanager
def stalled(method):
    """The store's real puts or prefetches do not start until the end. Gives the list of them."""
    gates, transfers, start = [], [], getattr(kf.Binding, method)

    def start_late(binding, *arguments, **options):
        source, target = (kf.wrap(memoryview(bytearray(1)), "block") for _ in range(2))
        gates.append(kf.copy(source, target, [0], [0], held=True))
        transfers.append(start(binding, *arguments, after=gates[-1], **options))
        return transfers[-1]

    with mock.patch.object(kf.Binding, method, start_late):
        yield transfers
    for gate in gates:
        gate.ready(0)
    for transfer in transfers:
        with contextlib.suppress(kf.Error):
            transfer.wait()


def stalled_reads():
    return stalled("prefetch")


@contextlib.contextmanager
def full_disk():
    """No file grows past its first MiB."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def damage_blocks(store):
    """Inverts every block on the disk."""
    path = store / "kvferry.blocks"
    with path.open("r+b") as file:
        inverted = file.read().translate(bytes(range(255, -1, -1)))
        file.seek(0)
        file.write(inverted)
