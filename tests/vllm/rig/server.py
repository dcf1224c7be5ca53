"""`vllm serve`, on a Unix socket."""

import json
import os
import sys
import tempfile
import uuid
from pathlib import Path

import httpx
import msgspec
import zmq
from prometheus_client.parser import text_string_to_metric_families

from .process import DEADLINE, Process, wait_until

# The development mode adds /reset_prefix_cache.
ENVIRONMENT = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_LOG_STATS_INTERVAL": "0.2"}


def run_forked(command):
    from vllm.entrypoints.cli.main import main

    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
    sys.argv = command
    main()


def run_anew(command):
    os.execvp(command[0], command)


class Server(Process):
    """Starts in the background. With `anew` it is the installed command, and shares nothing with the fork server."""

    def __init__(self, model, store, anew=False, flags=()):
        sockets = Path(tempfile.gettempdir(), uuid.uuid4().hex[:8])
        self.replay = f"ipc://{sockets}.replay"
        events = {"enable_kv_cache_events": True, "endpoint": f"ipc://{sockets}.events", "replay_endpoint": self.replay}
        command = ["vllm", "serve", str(model), "--kv-transfer-config", json.dumps(store.transfer_config())]
        command += ["--kv-events-config", json.dumps(events), "--host", "127.0.0.1", "--uds", f"{sockets}.http"]
        command += ["--dtype", "bfloat16", "--enforce-eager", "--max-model-len", "1024", "--max-num-seqs", "4"]
        command += ["--kv-cache-memory-bytes", str(64 << 20), "--shutdown-timeout", "30", *flags]
        super().__init__(run_anew if anew else run_forked, (command,), ENVIRONMENT)
        transport = httpx.HTTPTransport(uds=f"{sockets}.http")
        self.client = httpx.Client(transport=transport, base_url="http://localhost", timeout=DEADLINE)

    def is_up(self):
        assert self.root.is_alive(), "the server has ended"
        try:
            return self.client.get("/health").is_success
        except httpx.TransportError:
            return False

    def stop(self):
        """As a service manager does, with SIGTERM."""
        self.root.terminate()
        self.root.join(DEADLINE)
        assert not self.root.is_alive(), "the server does not stop"

    def complete(self, prompt):
        """Returns the tokens of a greedy answer, and their log-probabilities."""
        wait_until(self.is_up, "the server is up")
        request = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "logprobs": 1}
        (choice,) = self.client.post("/v1/completions", json=request).raise_for_status().json()["choices"]
        return choice["logprobs"]["tokens"], choice["logprobs"]["token_logprobs"]

    def metric(self, name):
        families = text_string_to_metric_families(self.client.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        assert samples, f"/metrics has no {name}"
        return sum(sample.value for sample in samples)

    def events(self):
        """All KV events so far, as a router that joins late would ask for them."""
        events = []
        with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
            socket.rcvtimeo = DEADLINE * 1000
            socket.connect(self.replay)
            socket.send_multipart([b"", bytes(8)])
            while batch := socket.recv_multipart()[-1]:
                events += msgspec.msgpack.decode(batch)[1]
        return events
