"""Shares PyTorch's own GPU tensors between two processes, under each of its allocators. It needs a real GPU."""

import os
import pathlib
import socket
import subprocess
import sys

import kvferry as kf
import torch

AXES = "layer kv block token head dim"
SHAPE = (3, 2, 256, 16, 8, 128)
ALLOCATORS = {"": True, "expandable_segments:True": True, "backend:cudaMallocAsync": False}


def contents() -> torch.Tensor:
    return torch.randint(-30000, 30000, SHAPE, dtype=torch.int16, generator=torch.Generator().manual_seed(1))


def produce(channel: socket.socket) -> None:
    """Exports views into a larger tensor, which are filled only after a long spin."""
    data = contents().cuda()
    layers = list(torch.zeros((5, *SHAPE[1:]), dtype=torch.int16, device="cuda")[1:4])
    try:
        export = kf.export_cache(kf.wrap(layers, AXES), writable=True)
    except kf.UnsupportedError as refusal:
        channel.send(str(refusal).encode())
        return
    socket.send_fds(channel, [export.data], export.fds)
    channel.recv(1)
    event = kf.Event()
    channel.send(event.data)
    channel.recv(1)
    torch.cuda._sleep(2_000_000_000)
    for layer, values in zip(layers, data, strict=True):
        layer.copy_(values)
    event.record()
    channel.send(b"queued")
    channel.recv(1)
    data[:, :, 9] = data[:, :, 200]
    channel.send(b"written" if torch.equal(torch.stack(layers), data) else b"wrong")
    channel.recv(1)


def consume(channel: socket.socket, exportable: bool, files_before: set[str]) -> str:
    data, fds, _, _ = socket.recv_fds(channel, 1 << 16, 253)
    if not exportable:
        assert b"allocate it with" in data, data
        return "refused"
    assert fds, data
    theirs = kf.import_cache(data, fds)
    assert set(os.listdir("/dev/shm")) <= files_before, "shared memory has a name, which a crash would leave behind"
    channel.send(b"g")
    event = kf.Event(channel.recv(1 << 16))
    ours = torch.zeros((256, 8, 3, 2, 16, 128), dtype=torch.int16, device="cuda")
    cache, ids = kf.wrap(ours, "block head layer kv token dim"), list(range(256))
    kf.copy(theirs, cache, ids, ids).wait()
    channel.send(b"g")
    assert channel.recv(16) == b"queued"
    event.wait_stream()
    transfer = kf.copy(theirs, cache, ids, ids)
    assert not torch.cuda.current_stream().query(), "the host waited for the producer"
    transfer.wait()
    assert torch.equal(ours.cpu(), contents().permute(2, 4, 0, 1, 3, 5))
    kf.copy(cache, theirs, [200], [9]).wait()
    channel.send(b"g")
    assert channel.recv(16) == b"written"
    return f"exchanged, with {len(fds)} file descriptors"


def main() -> None:
    if sys.argv[1:] == ["produce"]:
        return produce(socket.socket(fileno=0))
    for allocator, exportable in ALLOCATORS.items():
        before = set(os.listdir("/dev/shm"))
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        ours.settimeout(60)
        environment = {**os.environ, "PYTORCH_CUDA_ALLOC_CONF": allocator}
        producer = subprocess.Popen([sys.executable, __file__, "produce"], stdin=theirs, env=environment)
        theirs.close()
        try:
            print(f"{allocator or 'default allocator'}: {consume(ours, exportable, before)}")
        finally:
            producer.kill()
            producer.wait()
            # The driver's file for a shared event does outlive a kill, as the manual says.
            for file in pathlib.Path("/dev/shm").glob(f"cuda.shm.*.{producer.pid:x}.*"):
                file.unlink()


if __name__ == "__main__":
    main()
