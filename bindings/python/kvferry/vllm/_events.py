"""The store's feed as vLLM's KV events, from which routers learn what an engine can hit."""

import itertools
from typing import NamedTuple

from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved, BlockStored, KVCacheEvent
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.block_pool import to_event_extra_keys
from vllm.v1.core.kv_cache_manager import KVCacheManager

from .._errors import Error
from ._engine import warn_of
from ._groups import Group
from ._saves import Save


class _Origin(NamedTuple):
    save: Save
    position: int


class Events:
    def __init__(self, groups: list[Group], manager: KVCacheManager, medium: str) -> None:
        self._groups, self._manager, self._medium = groups, manager, medium
        self._cursors = dict.fromkeys(groups, 0)
        self._has_new_spaces = False
        self._saves: list[Save] = []

    def expect(self, save: Save) -> None:
        """The feed has only keys. An event for a block of this save will have its tokens too."""
        self._saves.append(save)

    def note_new_spaces(self) -> None:
        self._has_new_spaces = True

    def take(self) -> list[KVCacheEvent]:
        events = [AllBlocksCleared()] if self._has_new_spaces else []
        self._has_new_spaces = False
        try:
            for group in self._groups:
                self._read_feed(group, events)
        except Error as error:
            warn_of("the KV events are late", error)
            return events
        self._saves = [save for save in self._saves if not save.has_ended]
        return events

    def _read_feed(self, group: Group, events: list[KVCacheEvent]) -> None:
        feed = group.binding.feed(self._cursors[group])
        self._cursors[group] = feed.cursor
        # vLLM has no event that clears one medium, and a router loses less by forgetting than by a stale entry.
        if feed.has_dropped:
            events.insert(0, AllBlocksCleared())
        origins = self._origins(group) if feed.events else {}
        for kind, run in itertools.groupby(feed.events, lambda event: event.kind):
            keys = [event.key for event in run]
            if kind == "stored":
                # Parents before their children.
                keys.sort(key=lambda key: origins[key].position if key in origins else -1)
                events += [self._stored(group, key, origins.get(key)) for key in keys]
            elif kind == "evicted":
                hashes = [_hash_in(key) for key in keys]
                events.append(BlockRemoved(block_hashes=hashes, medium=self._medium, group_idx=group.number))
            else:
                events.append(AllBlocksCleared())

    def _origins(self, group: Group) -> dict[bytes, _Origin]:
        return {saved.key: _Origin(save, saved.position) for save in self._saves for saved in save.parts.get(group, ())}

    def _stored(self, group: Group, key: bytes, origin: _Origin | None) -> BlockStored:
        """Another engine's block has no tokens and a size of 0, as in the events of vLLM's own offloading."""
        kind, window = self._manager.kv_cache_event_metadata[group.number]
        event = BlockStored(
            block_hashes=[_hash_in(key)],
            parent_block_hash=None,
            token_ids=[],
            block_size=0,
            lora_id=None,
            medium=self._medium,
            lora_name=None,
            group_idx=group.number,
            kv_cache_spec_kind=kind,
            kv_cache_spec_sliding_window=window,
        )
        if origin is None:
            return event
        request, position, pool = origin.save.request, origin.position, self._manager.block_pool
        start, end = position * group.block_tokens, (position + 1) * group.block_tokens
        event.token_ids, event.block_size = list(request.all_token_ids[start:end]), group.block_tokens
        event.extra_keys = to_event_extra_keys([pool.generate_event_extra_keys(request, start, end, 0)[0]])
        if position > 0:
            event.parent_block_hash = _hash_in(group.hashes(request, range(position - 1, position))[0])
        if request.lora_request is not None:
            event.lora_id, event.lora_name = request.lora_request.adapter_id, request.lora_request.name
        if pool.num_hash_lookahead_tokens:
            event.lookahead_token_ids = [pool.get_lookahead_token_ids(request, end)]
        return event


def _hash_in(key: bytes) -> object:
    """vLLM's hash, which a key starts with, in the form that its events have."""
    return kv_cache_utils.maybe_convert_block_hash(key[: len(kv_cache_utils.NONE_HASH)])
