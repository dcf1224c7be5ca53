"""`vllm serve` as its user sees it: answers, metrics, the log line and KV events."""

import pytest
from rig.models import prompt
from rig.process import wait_until

STORY = "".join(f"On day {day} the ferry carried {day * 7 % 23 + 2} people across the river. " for day in range(1, 19))
QUESTION = STORY + "On day 3 the ferry carried"
# Its whole blocks of 64 tokens, vLLM's default.
BLOCKS, HIT = 4, 256
# Layers, keys and values, heads, dimensions, and the bytes of a BF16.
TOKEN_BYTES = 30 * 2 * 3 * 64 * 2


def assert_answers_from_the_store(server, expected):
    assert server.complete(QUESTION) == expected
    wait_until(lambda: server.metric("vllm:external_prefix_cache_queries_total"), "the request is counted")
    assert server.metric("vllm:external_prefix_cache_hits_total") == HIT


def stored_blocks(server, medium):
    """The hash, the parent's hash and the tokens of each block that the KV events have announced."""
    blocks = []
    for event in server.events():
        if event["type"] == "BlockStored" and event["medium"] == medium:
            hashes, size = event["block_hashes"], event["block_size"]
            parents = [event["parent_block_hash"], *hashes]
            blocks += [(each, parents[i], event["token_ids"][i * size :][:size]) for i, each in enumerate(hashes)]
    return blocks


def blocks_left(server):
    """What a router would take to be in the store's memory."""
    hashes = set()
    for event in server.events():
        if event.get("medium") == "CPU" and event["type"] == "BlockStored":
            hashes.update(event["block_hashes"])
        elif event.get("medium") == "CPU":
            hashes.difference_update(event["block_hashes"])
    return hashes


def test_a_replica_and_a_restart_after_a_kill_answer_from_the_store(serve, store, smol):
    first, replica = serve(smol), serve(smol)
    first.complete(QUESTION)
    local_hit = first.complete(QUESTION)
    store.wait_for_keys_on_disk(BLOCKS)
    assert_answers_from_the_store(replica, local_hit)

    first.kill()
    replica.kill()
    assert_answers_from_the_store(serve(smol, anew=True), local_hit)


@pytest.mark.exhaustive
def test_a_server_that_is_stopped_at_once_leaves_its_blocks_on_disk(serve, store, smol):
    server = serve(smol)
    server.complete(QUESTION)
    server.stop()
    assert store.stats()["keys"] == BLOCKS


def test_the_metrics_the_log_and_the_events_show_what_the_store_does(serve, store, smol):
    store.settings.update(memory="16MiB", disk=0)
    server = serve(smol)
    server.complete(QUESTION)
    wait_until(lambda: server.metric("vllm:kvferry_keys") == BLOCKS, "the blocks are saved")
    server.client.post("/reset_prefix_cache").raise_for_status()
    server.complete(QUESTION)

    wait_until(lambda: server.metric("vllm:kvferry_load_seconds_count") == 1, "the load is counted")
    assert server.metric("vllm:kvferry_hit_tokens_total") == HIT
    assert server.metric("vllm:kvferry_lookup_tokens_total") == server.metric("vllm:prompt_tokens_total")
    assert server.metric("vllm:kvferry_saved_bytes_total") == HIT * TOKEN_BYTES
    assert server.metric("vllm:kvferry_loaded_bytes_total") == HIT * TOKEN_BYTES
    assert 1.3 < server.metric("vllm:kvferry_packing_ratio") < 1.6
    assert server.metric("vllm:kvferry_load_seconds_sum") > 0 and server.metric("vllm:kvferry_save_seconds_sum") > 0
    for figure in f"hit_tokens={HIT}", f"loaded_bytes={HIT * TOKEN_BYTES}", "packing_ratio=1.", "mean_load_seconds=":
        server.wait_for_log(f"kvferry_{figure}")

    # A router can treat the store's blocks as it does those in the engine's own cache.
    in_engine = stored_blocks(server, "GPU")[:BLOCKS]
    assert stored_blocks(server, "CPU") == in_engine
    for seed in range(6):
        server.complete(prompt(seed, HIT + 1))
    wait_until(lambda: server.metric("vllm:kvferry_evictions") > 0, "the store evicts")
    wait_until(lambda: len(blocks_left(server)) == store.stats()["keys"], "the events add up to the store's keys")
    assert len(blocks_left(server)) < len(stored_blocks(server, "CPU"))
