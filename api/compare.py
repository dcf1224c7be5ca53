"""Compares the facts on standard input with a record, which has one a line.

Usage: compare.py [--write] RECORD

A fact that is gone is a break, and exits with 1. New facts alone are an addition, which exits with 2, or with --write
is recorded.
"""

import sys
from pathlib import Path


def main(arguments: list[str]) -> int:
    write, record = arguments[0] == "--write", Path(arguments[-1])
    recorded = set(record.read_text().splitlines()) if record.exists() or not write else set()
    found = set(filter(None, sys.stdin.read().splitlines()))
    if not found:
        sys.exit(f"{record}: no facts came to compare it with")
    gone, new = sorted(recorded - found), sorted(found - recorded)
    if write and not gone:
        record.write_text("".join(f"{fact}\n" for fact in sorted(found)))
        print(f"{record}: {len(found)} facts, {len(new)} of them new")
        return 0
    for line in [*(f"- {fact}" for fact in gone), *(f"+ {fact}" for fact in new)]:
        print(line)
    if gone:
        print(f"{record}: BREAK. Programs rely on the lines marked -. Restore them, and add beside them.")
        return 1
    if new:
        print(f"{record}: addition. Nothing breaks. Run 'make api' and commit the result.")
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
