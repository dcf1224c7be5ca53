"""The caches that every library is given, and the check of what each did to them."""

import ctypes
from dataclasses import dataclass

import torch

POISON = 0x5A5A


@dataclass(frozen=True)
class Shape:
    """One block of bf16 values."""

    title: str
    layers: int
    kv: int
    tokens: int
    heads: int
    dim: int

    @property
    def elements(self) -> int:
        return self.layers * self.kv * self.tokens * self.heads * self.dim

    @property
    def bytes(self) -> int:
        return 2 * self.elements


@dataclass(frozen=True)
class Layouts:
    """The axes of the two pools' memory, outermost first."""

    paged: str
    universal: str


AXES = ("block", "layer", "kv", "token", "head", "dim")
DEFAULT_LAYOUTS = Layouts("layer kv block token head dim", "block head layer kv token dim")

REFERENCE = Shape("Llama 70B", 80, 2, 16, 8, 128)
SWEPT = {
    "llama8b": Shape("Llama 8B", 32, 2, 16, 8, 128),
    "llama70b_tp8": Shape("Llama 70B, one rank of 8", 80, 2, 16, 1, 128),
    "mla": Shape("MLA", 61, 1, 16, 1, 576),
    "one_token": Shape("Llama 8B, one-token blocks", 32, 2, 1, 8, 128),
}


def pool_blocks(moved: int) -> int:
    return moved + max(moved // 8, 128)


def tensor_at(address: int, size: int) -> torch.Tensor:
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.int16)


def finish(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.current_stream().synchronize()


class Pools:
    """A layer-separate NHD pool on `device`, a universal pool, and shuffled ids into each.

    The values are held as int16, so that random bits compare equal to themselves. The layers are
    views of one tensor, which lets PyTorch move them all in one operation. A library with
    layouts of its own takes the same memory in those, and `expect` is told which they are.
    """

    def __init__(self, shape: Shape, moved: int, device: torch.device, host: torch.Tensor | None) -> None:
        blocks = pool_blocks(moved)
        self.shape, self.blocks, self.moved, self.device = shape, blocks, moved, device
        self.paged = self.arranged(self.empty(blocks), DEFAULT_LAYOUTS.paged)
        flat = self.empty(blocks) if host is None else host[: blocks * shape.elements]
        self.universal = self.arranged(flat, DEFAULT_LAYOUTS.universal)
        self.expected = self.empty(blocks)
        self.crosses_link = host is not None
        shuffle = torch.Generator().manual_seed(moved)
        self.paged_ids = torch.randperm(blocks, generator=shuffle)[:moved]
        self.universal_ids = torch.randperm(blocks, generator=shuffle)[:moved]

    def empty(self, blocks: int) -> torch.Tensor:
        return torch.empty(blocks * self.shape.elements, dtype=torch.int16, device=self.device)

    def arranged(self, pool: torch.Tensor, axes: str) -> torch.Tensor:
        """A pool's memory, taken to have these axes."""
        s = self.shape
        extents = dict(zip(AXES, (self.blocks, s.layers, s.kv, s.tokens, s.heads, s.dim), strict=True))
        return pool.view([extents[axis] for axis in axes.split()])

    def by_block(self, pool: torch.Tensor, axes: str) -> torch.Tensor:
        """The same, but indexed in the order of AXES."""
        return self.arranged(pool, axes).permute([axes.split().index(axis) for axis in AXES])

    def prepare(self, to_universal: bool) -> None:
        """Fills the source with random bits. `source` holds them on the device, where the check is quick."""
        pool, self.destination = (self.paged, self.universal) if to_universal else (self.universal, self.paged)
        self.to_universal = to_universal
        self.source = pool if pool.device == self.device else self.empty(self.blocks)
        self.source.random_(-(2**15), 2**15)
        if self.source is not pool:
            pool.view(-1).copy_(self.source)
        self.expected_layouts: Layouts | None = None

    def expect(self, layouts: Layouts) -> None:
        """Works out what the destination must become."""
        if layouts == self.expected_layouts:
            return
        self.expected_layouts = layouts
        sides = [(layouts.paged, self.paged_ids), (layouts.universal, self.universal_ids)]
        (src_axes, src_ids), (dst_axes, dst_ids) = sides if self.to_universal else sides[::-1]
        src, dst = self.by_block(self.source, src_axes), self.by_block(self.expected, dst_axes)
        src_ids, dst_ids = src_ids.to(self.device), dst_ids.to(self.device)
        self.expected.fill_(POISON)
        for layer in range(self.shape.layers):
            dst[dst_ids, layer] = src[src_ids, layer]

    def pieces(self, pool: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return pool.view(-1).split(1 << 28)

    def poison(self) -> None:
        # From the GPU, so that no pinned line is left dirty in the CPU's cache.
        pieces = self.pieces(self.destination)
        poison = torch.full_like(pieces[0], POISON, device=self.device)
        for piece in pieces:
            piece.copy_(poison[: len(piece)])
        finish(self.device)

    def wrong_bytes(self) -> int:
        """Over the whole destination pool, so that a stray write counts too."""
        wrong = 0
        for got, wanted in zip(self.pieces(self.destination), self.pieces(self.expected), strict=True):
            got = got.to(self.device)
            if not torch.equal(got, wanted):
                wrong += int((got.view(torch.uint8) != wanted.view(torch.uint8)).sum())
        return wrong
