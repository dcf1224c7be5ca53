"""A tree of processes, forked from a server that has imported vLLM already, with its output in a file."""

import contextlib
import multiprocessing
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import psutil

from .environment import ON_GPU

# On a GPU, a first request compiles its kernels.
DEADLINE = 300 if ON_GPU else 180

context = multiprocessing.get_context("forkserver")
# A process that has imported vLLM's models may have started CUDA, and then cannot fork.
context.set_forkserver_preload(["vllm.entrypoints.llm" if ON_GPU else "rig.preload"])


def wait_until(condition, what):
    """Returns the first true result of `condition()`."""
    deadline = time.monotonic() + DEADLINE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.02)
    return result


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
    except psutil.NoSuchProcess:
        return True


def run_logged(log_path, environment, main, arguments):
    with open(log_path, "a") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    sys.stdout.reconfigure(line_buffering=True)
    os.environ.update(environment)
    # The fork server's children would inherit its start method, and vLLM expects Python's default.
    multiprocessing.set_start_method("fork", force=True)
    main(*arguments)


class Process:
    def __init__(self, main, arguments, environment):
        self.log_file = tempfile.NamedTemporaryFile("r", errors="replace")  # noqa: SIM115, it lives as long as this
        self.root = context.Process(target=run_logged, args=(self.log_file.name, environment, main, arguments))
        self.root.start()

    def log(self):
        self.log_file.seek(0)
        return self.log_file.read()

    def wait_for_log(self, text):
        wait_until(lambda: text in self.log(), f"the log has {text!r}")

    def kill(self):
        """Ends the whole tree with SIGKILL."""
        tree = []
        if self.root.is_alive():
            root = psutil.Process(self.root.pid)
            tree = [root, *root.children(recursive=True)]
        for process in tree:
            with contextlib.suppress(psutil.NoSuchProcess):
                # That one removes the others' semaphores and shared memory, and then ends by itself.
                if "multiprocessing.resource_tracker" not in " ".join(process.cmdline()):
                    process.kill()
        wait_until(lambda: all(has_ended(process) for process in tree), "the killed processes end")
        self.root.join()

        # OpenMP leaves a file for each process that was forked or killed. The log names those that ended earlier.
        for pid in {self.root.pid, *(process.pid for process in tree), *re.findall(r" pid=(\d+)\)", self.log())}:
            Path(f"/dev/shm/__KMP_REGISTERED_LIB_{pid}_{os.getuid()}").unlink(missing_ok=True)
