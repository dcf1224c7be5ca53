"""The back end in SGLang's real server."""

import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import faults
import kvferry as kf
import on_cpu
import pytest
from real_server import ServerEnded, backend_settings, eventually
from tiny_models import PAGE, STATE_OPTIONS, let_files_age, tokens, write_adapter

exhaustive = pytest.mark.exhaustive

PROMPT = tokens(0)
STORED = 6 * PAGE
NEEDS = {"mamba": STATE_OPTIONS}


def save(server, prompt=PROMPT, **fields):
    """Computes a prompt that must miss. Returns what a hit in SGLang's own cache then gives."""
    # Mamba's state is kept only where a request ends.
    first = server.generate(prompt[:STORED], new_tokens=1, **fields)
    assert (first.from_sglang, first.from_store) == (0, 0)
    own_hit = server.generate(prompt, **fields)
    assert own_hit.from_sglang == STORED
    server.forget()
    return own_hit.output


def hit(server, prompt=PROMPT, **fields):
    answer = server.generate(prompt, **fields)
    assert (answer.from_sglang, answer.from_store) == (0, STORED)
    server.forget()
    return answer.output


def crash(server, store):
    """Kills a server once its pages are on the disk, which an idle store would see to within a second."""
    kf.open_store(store).close()
    server.kill()


def figures(store):
    with kf.open_store(store) as opened:
        return opened.stats()


def assert_close(output, expected):
    """Other ranks round otherwise. A spoiled page moves these by far more."""
    likeliest, expected_likeliest = ([entry[0] for entry in each[1][0]] for each in (output, expected))
    assert likeliest == pytest.approx(expected_likeliest, abs=0.05)


@pytest.mark.parametrize("kind", ["llama", "window", "mamba", pytest.param("mla", marks=exhaustive)])
def test_a_restarted_server_answers_as_from_its_own_cache(serve, checkpoint, store, kind):
    server = serve(checkpoint(kind), **NEEDS.get(kind, {}))
    expected = save(server)
    crash(server, store)
    assert hit(serve(checkpoint(kind), **NEEDS.get(kind, {}))) == expected
    assert figures(store)["packing_ratio"] > 1


@pytest.mark.parametrize("kind", ["llama", *(pytest.param(k, marks=exhaustive) for k in ("window", "mamba", "mla"))])
def test_the_comparisons_notice_a_spoiled_page(serve, checkpoint, kind):
    server = serve(checkpoint(kind), patch=faults.spoiled_loads, **NEEDS.get(kind, {}))
    expected = save(server)
    output = hit(server)
    assert output != expected
    with pytest.raises(AssertionError):
        assert_close(output, expected)


@exhaustive
@pytest.mark.parametrize(
    "options", [{"hicache_mem_layout": "layer_first"}, {"hicache_host_memory_mode": "buffer_only"}], ids=str
)
def test_replicas_share_a_store(serve, checkpoint, options):
    one, other = serve(checkpoint()), serve(checkpoint(), **options)
    for seed, (saver, loader) in enumerate([(one, other), (other, one)]):
        expected = save(saver, tokens(seed))
        assert hit(loader, tokens(seed)) == expected


@pytest.mark.parametrize(
    ("kind", "ranks"),
    [
        ("llama", {"tp_size": 2}),
        pytest.param("llama", {"tp_size": 4, "patch": on_cpu.replicated_heads}, marks=exhaustive),
        pytest.param("llama", {"pp_size": 2}, marks=exhaustive),
        pytest.param("window", {"tp_size": 2}, marks=exhaustive),
        pytest.param("mamba", {"tp_size": 2}, marks=exhaustive),
        pytest.param("mla", {"tp_size": 2}, marks=exhaustive),
        pytest.param("mla", {"tp_size": 2, "attn_dp_size": 2}, marks=exhaustive),
    ],
    ids=["tp 2", "tp 4", "pp 2", "window", "mamba", "mla", "data-parallel attention"],
)
def test_one_rank_and_several_hit_what_the_other_saved(serve, checkpoint, kind, ranks):
    options = NEEDS.get(kind, {})
    one, several = serve(checkpoint(kind), **options), serve(checkpoint(kind), **options, **ranks)
    route = {"routed_dp_rank": 1} if "attn_dp_size" in ranks else {}
    expected = save(several, tokens(1), **route)
    assert hit(several, tokens(1), **route) == expected
    assert_close(hit(one, tokens(1)), expected)
    expected = save(one, tokens(2))
    assert_close(hit(several, tokens(2), **route), expected)


@exhaustive
def test_ranks_with_padded_heads_get_their_own_pages_back(serve, checkpoint):
    server = serve(checkpoint(), tp_size=4)
    expected = save(server)
    assert hit(server) == expected


def test_salts_and_extra_keys_keep_requests_apart(serve, checkpoint):
    server = serve(checkpoint())
    requests = [{}, {"cache_salt": "a"}, {"cache_salt": "b"}, {"extra_key": "a"}]
    outputs = [save(server, **fields) for fields in requests]
    assert hit(server, cache_salt="b") == outputs[2]


@exhaustive
def test_another_adapter_at_the_same_path_misses(serve, checkpoint, store, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", seed=1)
    options = {"lora_paths": f"tuned={adapter}", "lora_backend": "torch_native"}
    server = serve(checkpoint(), **options)
    plain, first = save(server), save(server, lora_path="tuned")
    crash(server, store)

    server = serve(checkpoint(), **options)
    assert hit(server, lora_path="tuned") == first != plain
    write_adapter(adapter, seed=2)
    assert server.call("unload_lora_adapter", lora_name="tuned").ok
    assert server.call("load_lora_adapter", lora_name="tuned", lora_path=str(adapter)).ok
    second = save(server, lora_path="tuned")
    crash(server, store)

    assert save(serve(checkpoint(), **options), lora_path="tuned") == second != first


@exhaustive
def test_other_weights_at_the_same_path_miss(serve, checkpoint, store, tmp_path):
    model = shutil.copytree(checkpoint(), tmp_path / "model")
    let_files_age()
    server = serve(model)
    old = save(server)
    crash(server, store)
    shutil.copy(checkpoint(seed=1) / "model.safetensors", model)
    let_files_age()
    assert save(serve(model)) != old


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=exhaustive)])
def test_a_live_update_misses_and_leaves_the_checkpoints_pages_alone(serve, checkpoint, store, ranks):
    server = serve(checkpoint(), tp_size=ranks)
    old = save(server)
    assert server.call("update_weights_from_disk", model_path=str(checkpoint(seed=1))).ok
    new = save(server)
    assert hit(server) == new != old
    save(server, tokens(1))
    crash(server, store)

    server = serve(checkpoint(), tp_size=ranks)
    assert hit(server) == old
    assert server.generate(tokens(1)).from_store == 0


@exhaustive
def test_pages_that_mix_old_and_new_weights_miss_after_a_flush(serve, checkpoint):
    server = serve(checkpoint(), hicache_write_policy="write_through_selective")
    server.generate(PROMPT)
    assert server.call("update_weights_from_disk", model_path=str(checkpoint(seed=1)), flush_cache=False).ok
    # SGLang saves a page once it is reused, and so saves these as if the new weights had made them.
    assert [server.generate(PROMPT).from_sglang for _ in range(2)] == [STORED, STORED]
    server.forget()
    assert server.generate(PROMPT).from_store == 0


@exhaustive
def test_dummy_weights_hit_on_all_ranks_but_not_after_a_restart(serve, checkpoint, store):
    server = serve(checkpoint(), load_format="dummy", tp_size=2)
    expected = save(server)
    assert hit(server) == expected
    assert "the load format 'dummy'" in server.log()
    crash(server, store)
    assert serve(checkpoint(), load_format="dummy", tp_size=2).generate(PROMPT).from_store == 0


@exhaustive
def test_sleep_keeps_the_pages_unless_it_discards_the_weights(serve, checkpoint):
    server = serve(checkpoint())
    expected = save(server)
    for call in "release_memory_occupation", "resume_memory_occupation":
        assert server.call(call, tags=["kv_cache"]).ok
    assert hit(server) == expected
    for call in "release_memory_occupation", "resume_memory_occupation":
        assert server.call(call, tags=["weights"]).ok
    assert server.generate(PROMPT).from_store == 0


@exhaustive
def test_nothing_older_than_a_clear_is_served(serve, checkpoint):
    server = serve(checkpoint())
    save(server, tokens(1))
    save(server, tokens(2))
    assert server.call("hicache/storage-backend/clear").ok
    assert server.generate(tokens(1)).from_store == 0
    server.kill()
    assert serve(checkpoint()).generate(tokens(2)).from_store == 0


def test_a_damaged_page_is_recomputed_and_hits_next_time(serve, checkpoint, store):
    server = serve(checkpoint())
    recomputed = server.generate(PROMPT)
    expected = server.generate(PROMPT).output
    server.forget()
    crash(server, store)
    faults.damage_blocks(store)

    server = serve(checkpoint())
    assert server.generate(PROMPT) == recomputed
    assert figures(store)["damaged_keys"] > 0
    server.forget()
    assert hit(server) == expected


@exhaustive
def test_requests_are_recomputed_while_the_disk_is_stalled(serve, checkpoint, store):
    server = serve(checkpoint())
    recomputed = [server.generate(tokens(seed)) for seed in range(3)]
    server.forget()
    crash(server, store)
    server = serve(checkpoint(), patch=faults.stalled_reads, settings={"timeout": 0.5})
    assert [server.generate(tokens(seed)) for seed in range(3)] == recomputed
    assert server.log().count("the disk took more than 0.5 s") == 1


@exhaustive
def test_aborts_retractions_and_evictions_store_no_wrong_page(serve, checkpoint, store):
    small = {"max_total_tokens": 32 * PAGE, "settings": {"memory": "1MiB", "disk": "2MiB"}}
    oracle = serve(checkpoint(), hicache_storage_backend=None)
    server = serve(checkpoint(), **small, schedule_conservativeness=0)

    def run(seed):
        sampling = {"temperature": 0, "max_new_tokens": 80}
        reply = server.call("generate", input_ids=tokens(seed % 24), sampling_params=sampling)
        if seed % 16 == 15:
            server.call("abort_request", abort_all=True)
        return reply.json().get("meta_info", {})

    with ThreadPoolExecutor(8) as threads:
        outcomes = list(threads.map(run, range(48)))
    assert any(each.get("num_retractions") for each in outcomes)
    assert any(each.get("finish_reason", {}).get("type") == "abort" for each in outcomes)
    server.forget()

    answers = {seed: server.generate(tokens(seed)) for seed in reversed(range(24))}
    assert any(answer.from_store for answer in answers.values()) and figures(store)["evictions"] > 0
    for seed, answer in answers.items():
        assert_close(answer.output, oracle.generate(tokens(seed)).output)


@exhaustive
def test_saves_and_loads_show_in_the_metrics(serve, checkpoint):
    server = serve(checkpoint(), enable_metrics=True)
    save(server)
    hit(server)

    def total(name):
        found = re.search(rf"^sglang:{name}_sum\S* (\S+)$", server.call("metrics", "GET").text, re.MULTILINE)
        return found and float(found[1])

    eventually(lambda: total("prefetch_pgs"), "the metrics")
    assert total("backup_pgs") == total("prefetch_pgs") == STORED // PAGE
    assert total("backup_bandwidth") > 0 and total("prefetch_bandwidth") > 0


@exhaustive
def test_a_misspelt_setting_stops_the_start(serve, checkpoint):
    with pytest.raises(ServerEnded, match='did you mean "disk"'):
        serve(checkpoint(), settings={"dsik": "1GiB"})


@exhaustive
def test_only_a_server_that_started_with_the_back_end_can_attach_it(serve, checkpoint, store):
    config = json.dumps(backend_settings(store, prefetch_threshold=PAGE))
    attach = {"hicache_storage_backend": "dynamic", "hicache_storage_backend_extra_config_json": config}
    server = serve(checkpoint(), hicache_storage_backend=None)
    assert "restart it with" in server.call("hicache/storage-backend", "PUT", **attach).text

    server = serve(checkpoint())
    save(server)
    assert server.call("hicache/storage-backend", "DELETE").ok
    assert server.call("update_weights_from_disk", model_path=str(checkpoint(seed=1))).ok
    assert server.call("hicache/storage-backend", "PUT", **attach).ok
    expected = save(server)
    assert hit(server) == expected
