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
    views of one tensor, which lets PyTorch move them all in one operation.
    """

    def __init__(self, shape: Shape, moved: int, device: torch.device, host: torch.Tensor | None) -> None:
        s, blocks = shape, pool_blocks(moved)
        self.shape, self.moved, self.device = shape, moved, device
        self.paged = self.empty(blocks).view(s.layers, s.kv, blocks, s.tokens, s.heads, s.dim)
        flat = self.empty(blocks) if host is None else host[: blocks * s.elements]
        self.universal = flat.view(blocks, s.heads, s.layers, s.kv, s.tokens, s.dim)
        self.crosses_link = host is not None
        shuffle = torch.Generator().manual_seed(moved)
        self.paged_ids = torch.randperm(blocks, generator=shuffle)[:moved]
        self.universal_ids = torch.randperm(blocks, generator=shuffle)[:moved]

    def empty(self, blocks: int) -> torch.Tensor:
        return torch.empty(blocks * self.shape.elements, dtype=torch.int16, device=self.device)

    def prepare(self, to_universal: bool) -> None:
        """Fills the source with random bits, and works out what the destination must become."""
        paged = self.paged
        universal = torch.empty_like(self.universal, device=self.device)
        source = paged if to_universal else universal
        source.random_(-(2**15), 2**15)
        self.expected = (universal if to_universal else torch.empty_like(paged)).fill_(POISON)
        paged_ids, universal_ids = self.paged_ids.to(self.device), self.universal_ids.to(self.device)
        for layer in range(self.shape.layers):
            for kv in range(self.shape.kv):
                by_head = universal[:, :, layer, kv]
                if to_universal:
                    by_head[universal_ids] = paged[layer, kv][paged_ids].transpose(1, 2)
                else:
                    self.expected[layer, kv][paged_ids] = by_head[universal_ids].transpose(1, 2)
        if not to_universal:
            self.universal.copy_(universal)
        self.destination = self.universal if to_universal else self.paged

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
