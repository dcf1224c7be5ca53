"""Makes this process and its children find the test platform and the checkout's kvferry, as if pip had put them in."""

import configparser
import os
import sys
import tempfile
from pathlib import Path

import tomllib

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parents[1]
# Then vLLM keeps its own platform, and kvferry is an installed one.
ON_GPU = os.environ.get("KVFERRY_REQUIRE_GPU") == "1"

VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # The bundle for GPUs has neither library.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    # One thread for each engine makes its sums repeatable, and leaves a process safe to fork.
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TOKENIZERS_PARALLELISM": "false",
}


def write_dist_info(site, name, entry_points):
    folder = site / f"{name}-0.dist-info"
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 0\n")
    groups = configparser.ConfigParser()
    groups.read_dict(entry_points)
    with open(folder / "entry_points.txt", "w") as file:
        groups.write(file)


def install_from_the_checkout(site):
    """Gives the folders to import from."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    write_dist_info(site, "kvferry", project["entry-points"])
    write_dist_info(site, "torch_platform", {"vllm.platform_plugins": {"torch": "torch_platform:register"}})
    return [str(site), str(ROOT / "bindings/python")]


def prepare(scratch):
    """All that vLLM would write to the home folder or to /tmp goes under `scratch`. Call it before importing vLLM."""
    paths = os.environ["PYTHONPATH"].split(os.pathsep) if ON_GPU else install_from_the_checkout(scratch / "site")
    paths.append(str(TESTS))
    sys.path.extend(paths)
    os.environ.update(VARIABLES, PYTHONPATH=os.pathsep.join(paths))
    for variable in "TMPDIR", "VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT":
        os.environ[variable] = str(scratch)
    tempfile.tempdir = None

    # Without cached byte code, each import of vLLM takes twice as long.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    sys.dont_write_bytecode = False
