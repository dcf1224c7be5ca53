"""Which NIXL a process loads. Each candidate is the real wheel, which KVFERRY_NIXL_LIB names, under another path."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

LIBRARY = os.environ.get("KVFERRY_NIXL_LIB", "")
pytestmark = pytest.mark.skipif(".mesonpy.libs" not in LIBRARY, reason="KVFERRY_NIXL_LIB does not name a wheel's NIXL")

# The loader remembers the path that it was given, while /proc/self/maps resolves links.
PROGRAM = """
import ctypes, sys
import kvferry as kf
sys.path[:0] = sys.argv[1:]
kf.Agent("lo").close()
assert not [name for name in sys.modules if name.startswith("nixl")]
function = ctypes.CDLL("libnixl_capi.so").nixl_capi_create_params
info = (ctypes.c_char_p * 4)()
assert ctypes.CDLL(None).dladdr(function, info)
print(info[0].decode())
"""


def install(packages):
    packages.mkdir(parents=True)
    for entry in Path(LIBRARY).parents[1].iterdir():
        (packages / entry.name).symlink_to(entry)
    return packages


def loaded_from(*added_to_path, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "KVFERRY_NIXL_LIB"}
    environment |= {name: str(value) for name, value in variables.items()}
    command = [sys.executable, "-c", PROGRAM, *map(str, added_to_path)]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True, timeout=60).stdout
    return Path(output.splitlines()[-1]).parents[1]


def test_the_variable_wins_then_the_interpreters_own_wheel_then_a_guess(tmp_path):
    own, named = install(tmp_path / "own"), install(tmp_path / "named")
    guessed = install(tmp_path / "other/lib/python3.9/site-packages")
    assert loaded_from(own, VIRTUAL_ENV=tmp_path / "other") == own
    assert loaded_from(own, KVFERRY_NIXL_LIB=named / Path(LIBRARY).parent.name) == named
    assert loaded_from(VIRTUAL_ENV=tmp_path / "other") == guessed
