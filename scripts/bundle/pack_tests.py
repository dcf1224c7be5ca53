#!/usr/bin/env python3
"""Strips and compresses the test programs named in cargo's JSON messages into a folder."""

import json
import subprocess
import sys
from pathlib import Path


def main() -> None:
    folder = Path(sys.argv[1])
    for line in sys.stdin:
        message = json.loads(line)
        if not message.get("executable") or not message["profile"]["test"]:
            continue
        target = message["target"]
        names = {"test": target["name"], "bin": "unit-command"}
        program = folder / names.get(target["kind"][0], "unit")
        subprocess.run(["strip", "-o", program, message["executable"]], check=True)
        subprocess.run(["gzip", "-9", "--force", program], check=True)


if __name__ == "__main__":
    main()
