"""The package against the header, with the C compiler as the oracle."""

import ctypes
import inspect
import os
import re
import subprocess
from pathlib import Path

import kvferry as kf
import pytest
from kvferry import _abi as abi

PACKAGE = Path(kf.__file__).parent
STRUCTS = {name: kind for name, kind in vars(abi).items() if inspect.isclass(kind) and hasattr(kind, "_fields_")}
CONSTANTS = {name: value for name, value in vars(abi).items() if name.startswith("KVF_")}


@pytest.fixture(scope="module")
def header():
    return next(path for folder in Path(__file__).parents if (path := folder / "include/kvferry.h").exists())


@pytest.fixture(scope="module")
def code(header):
    return re.sub(r"/\*.*?\*/|//[^\n]*", "", header.read_text(), flags=re.S)


def test_every_function_is_declared_with_its_arguments(code):
    declared = {
        name: 0 if text == "void" else text.count(",") + 1 for name, text in re.findall(r"(kvf_\w+)\(([^)]*)\)", code)
    }
    assert declared == {name: len(types) - 1 for name, types in abi.FUNCTIONS.items()}, "run make python-abi"


def test_every_function_is_bound(code):
    source = "".join(path.read_text() for path in PACKAGE.glob("*.py") if path.name != "_abi.py")
    assert set(re.findall(r"(kvf_\w+)\(", code)) - set(re.findall(r"lib\.(kvf_\w+)", source)) == set()


def test_structs_and_constants_are_the_compilers(header, code, tmp_path):
    assert set(re.findall(r"struct (\w+) \{", code)) == set(STRUCTS), "run make python-abi"
    assert set(re.findall(r"#define (KVF_\w+)", code)) == set(CONSTANTS), "run make python-abi"
    ours = {name: value % 2**64 for name, value in CONSTANTS.items()}
    for name, kind in STRUCTS.items():
        ours[f"sizeof({name})"] = ctypes.sizeof(kind)
        for field, _ in kind._fields_:
            ours[f"offsetof({name}, {field})"] = getattr(kind, field).offset
            ours[f"sizeof((({name} *)0)->{field})"] = getattr(kind, field).size
    prints = "".join(f'printf("%llu\\n", (unsigned long long)({each}));\n' for each in ours)
    source = f'#include <stdio.h>\n#include "{header}"\nint main(void) {{\n{prints}}}\n'
    compiler = os.environ.get("CC", "cc").split()
    subprocess.run([*compiler, "-xc", "-", "-o", tmp_path / "sizes"], input=source, text=True, check=True)
    assert dict(zip(ours, map(int, subprocess.check_output([tmp_path / "sizes"]).split()), strict=True)) == ours


def test_every_status_has_an_exception():
    statuses = {value for name, value in CONSTANTS.items() if name.startswith("KVF_ERROR_")}
    assert {kind.status for kind in kf.Error.__subclasses__()} == statuses


def test_every_public_name_has_a_docstring():
    public = [getattr(kf, name) for name in kf.__all__ if not name.isupper()]
    assert [each for each in public if not each.__doc__] == []
