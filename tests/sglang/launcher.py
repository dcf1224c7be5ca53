"""What runs in a server's first process. A fork server imports this once, so each server and rank starts at once."""

import contextlib
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import on_cpu  # noqa: F401
import tomllib

# isort: split
import cpu_layers
import sglang.srt.entrypoints.http_server
import sglang.srt.models.registry
from sglang.launch_server import run_server
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args


def install_entry_point(site):
    """As pip would, for the checkout."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    target = project["entry-points"]["sglang.srt.plugins"]["kvferry"]
    record = site / "kvferry-0.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text("Name: kvferry\nVersion: 0\n")
    (record / "entry_points.txt").write_text(f"[sglang.srt.plugins]\nkvferry = {target}\n")
    sys.path.append(str(site))


@contextlib.contextmanager
def own_session(folder):
    os.setsid()
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    # A killed server leaves its sockets' files behind.
    tempfile.tempdir = str(folder)
    # PyTorch's own meeting point would listen on every interface.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/rendezvous"
    install_entry_point(folder / "site")
    cpu_layers.install()
    multiprocessing.set_start_method("fork", force=True)
    with mock.patch("multiprocessing.set_start_method"):
        yield


def launch(arguments, folder, patch):
    with own_session(folder), patch():
        load_plugins()
        run_server(prepare_server_args(arguments))


def generate_offline(options, folder, prompt, pipe):
    """Sends what a `sglang.Engine` answers."""
    with own_session(folder):
        engine = sglang.Engine(**options)
        try:
            sampling = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
            facts = engine.generate(input_ids=prompt, sampling_params=sampling, return_logprob=True)["meta_info"]
            pipe.send(facts["output_token_logprobs"])
        finally:
            engine.shutdown()
