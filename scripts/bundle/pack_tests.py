#!/usr/bin/env python3
"""Strips the test programs named in cargo's JSON messages, and packs them into one archive."""

import json
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path


def main() -> None:
    # Each program has its own copy of the library. In one archive, that is stored about once.
    with tempfile.TemporaryDirectory() as folder, tarfile.open(sys.argv[1], "w:xz") as archive:
        for line in sys.stdin:
            message = json.loads(line)
            if not message.get("executable") or not message["profile"]["test"]:
                continue
            target = message["target"]
            names = {"test": target["name"], "bin": "unit-command"}
            program = Path(folder, names.get(target["kind"][0], "unit"))
            subprocess.run(["strip", "-o", program, message["executable"]], check=True)
            archive.add(program, program.name)


if __name__ == "__main__":
    main()
