"""Puts the shared library and the command into the wheel.

They come from `cargo build --release`, or ready-made from the folder that KVFERRY_BUILT names.
"""

import json
import os
import platform
import shutil
import subprocess
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

LIBRARY = "libkvferry.so"


def build(root: str) -> Path:
    """Runs cargo, and asks it where the library went, since its configuration can move the target folder."""
    cargo = shutil.which(os.environ.get("CARGO", "cargo"))
    if cargo is None:
        raise RuntimeError("building kvferry needs Rust, and cargo is not on PATH; install it from https://rustup.rs")
    command = [cargo, "build", "--release", "--locked", "--message-format=json-render-diagnostics"]
    messages = subprocess.run(command, cwd=root, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    files = (Path(name) for message in messages for name in json.loads(message).get("filenames", ()))
    return next(file.parent for file in files if file.name == LIBRARY)


class NativeFiles(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        built = Path(os.environ.get("KVFERRY_BUILT") or build(self.root)).resolve()
        if version == "editable":
            link = Path(__file__).with_name("kvferry") / LIBRARY
            link.unlink(missing_ok=True)
            link.symlink_to(built / LIBRARY)
        else:
            build_data["force_include"][str(built / LIBRARY)] = f"kvferry/{LIBRARY}"
        build_data["shared_scripts"][str(built / "kvferry")] = "kvferry"
        # ctypes ties the wheel to a platform, but to no Python version.
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-linux_{platform.machine()}"
