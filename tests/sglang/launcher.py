"""What runs in a server's first process. A fork server imports this once, so each server and rank starts at once."""

import multiprocessing
import os
import tempfile
from unittest import mock

import on_cpu  # noqa: F401

# isort: split
import cpu_layers
import sglang.srt.entrypoints.http_server
import sglang.srt.models.registry  # noqa: F401
from sglang.launch_server import run_server
from sglang.srt.server_args import prepare_server_args


def launch(arguments, folder, patch):
    os.setsid()
    log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    # A killed server leaves its sockets' files behind.
    tempfile.tempdir = str(folder)
    # PyTorch's own meeting point would listen on every interface.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{folder}/rendezvous"
    cpu_layers.install()
    multiprocessing.set_start_method("fork", force=True)
    with patch(), mock.patch("multiprocessing.set_start_method"):
        run_server(prepare_server_args(arguments))
