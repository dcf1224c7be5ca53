"""The store of a test: its settings for an engine, and a view of it from outside the engine."""

import os
import shutil
import tempfile

import kvferry as kf
import numpy as np

from .process import wait_until


class Store:
    def __init__(self, path):
        self.path = path
        self.settings = {"path": str(path), "memory": "32MiB", "disk": "64MiB", "timeout": 60}

    def transfer_config(self):
        return {"kv_connector": "KvferryConnector", "kv_role": "kv_both", "kv_connector_extra_config": self.settings}

    def stats(self):
        with kf.open_store(self.path) as store:
            return store.stats()

    def flush(self):
        with kf.open_store(self.path) as store:
            store.flush()

    def wait_for_keys_on_disk(self, count):
        """Looks at a copy of the files, because closing the store itself would flush it."""

        def keys_in_a_copy():
            with tempfile.TemporaryDirectory() as copy:
                for name in "kvferry.index", "kvferry.blocks":
                    shutil.copy(self.path / name, copy)
                with kf.open_store(copy) as store:
                    return store.stats()["keys"]

        wait_until(lambda: keys_in_a_copy() >= count, f"{count} keys are on the disk")

    def damage(self):
        """Flips a bit in the middle of the blocks on disk. No process may have the store open."""
        blocks = np.memmap(self.path / "kvferry.blocks", np.uint8)
        used = np.flatnonzero(blocks)
        blocks[used[len(used) // 2]] ^= 1
        blocks.flush()

    def held_keys(self):
        return self.evict_down_to(0)

    def evict_down_to(self, count):
        """Stores up to many times the budgets, until the engines have so few keys left. Gives how many they have."""
        with kf.open_store(self.path) as store:
            stats = store.stats()
            filler = np.frombuffer(os.urandom(1 << 16), np.uint8).reshape(1, 1, 1, 1, 1, -1).copy()
            binding = store.bind(kf.wrap(filler, "layer kv block token head dim"), identity="filler")
            for _ in range(20 * int(stats["memory_budget_bytes"] + stats["disk_budget_bytes"]) // filler.nbytes):
                binding.put([os.urandom(16)], [0]).wait()
                left = sum(space.keys for space in store.spaces() if space.identity != "filler")
                if left <= count:
                    break
            return left
