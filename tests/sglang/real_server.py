"""SGLang's HTTP server with the back end, as a user starts it, on the CPU."""

import contextlib
import json
import multiprocessing
import os
import secrets
import signal
import socket
import time
from typing import NamedTuple

import psutil
import requests
from tiny_models import PAGE

PATIENCE = 200
# Only what a CPU and a tiny model need differs from SGLang's defaults.
ON_A_CPU = {
    "device": "cpu",
    "host": "127.0.0.1",
    "attention_backend": "torch_native",
    "grammar_backend": "none",
    "skip_tokenizer_init": True,
    "disable_overlap_schedule": True,
    "mem_fraction_static": 0.5,
    "max_total_tokens": 2048,
    "max_running_requests": 8,
    "page_size": PAGE,
}
HICACHE = {
    "enable_hierarchical_cache": True,
    "hicache_ratio": 2,
    "hicache_io_backend": "direct",
    "hicache_storage_backend": "dynamic",
}

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["launcher"])


class Answer(NamedTuple):
    # The tokens, each with its log-probability and those of the likeliest others.
    output: list
    from_sglang: int
    from_store: int


def backend_settings(store, **others):
    names = {"backend_name": "kvferry", "module_path": "kvferry.sglang", "class_name": "KvferryStorage"}
    return names | {"path": str(store), "memory": "32MiB", "disk": "64MiB"} | others


def command_line(model, **options):
    options = {"model_path": model} | ON_A_CPU | HICACHE | options
    words = []
    for name, value in options.items():
        if value is not None:
            words += ["--" + name.replace("_", "-")] + ([] if value is True else [str(value)])
    return words


def eventually(condition, what):
    give_up = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < give_up, f"still waiting for {what}"
        time.sleep(0.05)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def _launch(*arguments):
    import launcher

    launcher.launch(*arguments)


def _generate_offline(*arguments):
    import launcher

    launcher.generate_offline(*arguments)


def offline_answer(folder, model, prompt, **options):
    """The tokens and log-probabilities from a `sglang.Engine` in a process of its own, and that one's log."""
    options = {"model_path": str(model), "log_level": "info", "nccl_port": _free_port()} | ON_A_CPU | options
    pipe, far_end = _forks.Pipe()
    process = _forks.Process(target=_generate_offline, args=(options, folder, prompt, far_end))
    process.start()
    far_end.close()
    try:
        assert pipe.poll(PATIENCE), "the engine does not answer"
        return pipe.recv(), (folder / "log").read_text(errors="replace")
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()
        print((folder / "log").read_text(errors="replace"))


class ServerEnded(Exception):
    """The text is its log."""


class Server:
    def __init__(self, folder, model, store, *, settings=None, patch=contextlib.nullcontext, **options):
        self._folder, self._port = folder, _free_port()
        self._session = requests.Session()
        self._session.trust_env = False
        admin_key = secrets.token_hex(8)
        self._session.headers["Authorization"] = f"Bearer {admin_key}"
        config = backend_settings(store, prefetch_threshold=PAGE, hicache_storage_pass_prefix_keys=True)
        arguments = command_line(
            model,
            port=self._port,
            nccl_port=_free_port(),
            admin_api_key=admin_key,
            skip_server_warmup=True,
            sleep_on_idle=True,
            # By default, a slow machine would recompute.
            hicache_storage_prefetch_policy="wait_complete",
            hicache_storage_backend_extra_config=json.dumps(config | (settings or {})),
            **options,
        )
        self._process = _forks.Process(target=_launch, args=(arguments, folder, patch))
        self._process.start()

    def log(self):
        path = self._folder / "log"
        return path.read_text(errors="replace") if path.exists() else ""

    def wait_until_ready(self):
        def is_ready():
            if not self._process.is_alive():
                raise ServerEnded(self.log())
            with contextlib.suppress(requests.ConnectionError):
                return "ready to roll" in self.log() and self.call("model_info", "GET").ok

        eventually(is_ready, "the server to start")

    def call(self, path, method="POST", **body):
        return self._session.request(method, f"http://127.0.0.1:{self._port}/{path}", json=body, timeout=PATIENCE)

    def generate(self, prompt, new_tokens=4, **fields):
        sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        reply = self.call(
            "generate", input_ids=prompt, sampling_params=sampling, return_logprob=True, top_logprobs_num=5, **fields
        )
        assert reply.ok, reply.text
        facts = reply.json()["meta_info"]
        from_store = (facts["cached_tokens_details"] or {}).get("storage", 0)
        output = [facts["output_token_logprobs"], facts["output_top_logprobs"]]
        return Answer(output, facts["cached_tokens"] - from_store, from_store)

    def forget(self):
        """Empties SGLang's own caches. It refuses until its saves have ended."""
        eventually(lambda: self.call("flush_cache").ok, "the server to be idle")

    def kill(self):
        """Sends SIGKILL to all its processes."""
        if self._process is None:
            return
        processes = []
        with contextlib.suppress(psutil.NoSuchProcess):
            processes = psutil.Process(self._process.pid).children(recursive=True)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()
        self._process = None
        eventually(lambda: not any(map(_is_running, processes)), "the server's processes to end")


def _is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False
