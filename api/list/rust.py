"""Prints the facts of the Rust API. Usage: rust.py LISTER RUSTDOC_JSON"""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

# That a type lacks a trait is no promise, and stable Rust cannot name the other three.
NOT_PROMISED = re.compile(r"^impl.* (!core::|core::marker::(Freeze|UnsafeUnpin|StructuralPartialEq) )")


def closed_types(json_path: str) -> Iterator[str]:
    """Lists whole each type that a caller can match or build, because any addition to it is a break."""
    items = json.loads(Path(json_path).read_text())["index"]
    for item in items.values():
        if item["crate_id"] != 0 or "non_exhaustive" in item["attrs"]:
            continue
        [(kind, inner)] = item["inner"].items()
        if kind == "enum":
            members = inner["variants"]
        elif kind in ("struct", "variant") and isinstance(inner["kind"], dict):
            [fields] = inner["kind"].values()
            if isinstance(fields, dict):
                fields = [None] if fields["has_stripped_fields"] else fields["fields"]
            members = [] if None in fields else fields
        else:
            continue
        if members:
            yield f"{kind} {item['name']} has only: {', '.join(items[str(each)]['name'] for each in members)}"


def main(lister: str, json_path: str) -> None:
    for line in subprocess.check_output([lister, json_path], text=True).splitlines():
        if not NOT_PROMISED.match(line):
            # Private fields are no part of it either.
            print(re.sub(r"\(_(, _)*\)$", "", line))
    print(*closed_types(json_path), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
