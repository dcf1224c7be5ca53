"""Fails unless a binding's sources name every function, constant and struct field of the C header.

Usage: check_coverage.py HEADER SOURCE...

The C++ and Go bindings fill in the header's own structs, so their layouts cannot differ from it. What
can go wrong is that the header gains something that a binding never sets or reads.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Every struct's size is set in one place, and reserved fields stay zero.
IMPLICIT_FIELDS = {"size", "reserved", "reserved_2"}
# The version macros describe the header, and a binding reports the library's version instead.
CONSTANT = r"#define (KVF_(?!VERSION_)\w+)"
ONLY_FOR_PYTHON = "kvf_python_function"


def code_of(path: str) -> str:
    """Drops line comments, so that a mention in one does not count. Go keeps C code in block comments."""
    return re.sub(r"//.*", "//", Path(path).read_text())


def unbound(header: str, binding: str) -> Iterator[str]:
    words = set(re.findall(r"\w+", binding))
    for name in re.findall(r"\b(kvf_\w+)\(", header) + re.findall(CONSTANT, header):
        if name not in words and name != ONLY_FOR_PYTHON:
            yield name
    # A field counts only in a paragraph that names its struct, since many structs share field names.
    paragraphs = binding.split("\n\n")
    for struct, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", header, re.DOTALL):
        if re.search(rf"^using \w+ = {struct};", binding, re.MULTILINE):
            continue
        near = "".join(paragraph for paragraph in paragraphs if re.search(rf"\b{struct}\b", paragraph))
        for field in re.findall(r"(\w+)(?:\[\w+\])?;", body):
            if field not in IMPLICIT_FIELDS and not re.search(rf"\.{field}\b|\b{field}:", near):
                yield f"{struct}.{field}"


def main(header_path: str, *sources: str) -> None:
    header = re.sub(r"/\*.*?\*/", "", code_of(header_path), flags=re.DOTALL)
    binding = "\n\n".join(map(code_of, sources))
    if missing := list(unbound(header, binding)):
        sys.exit("not bound: " + ", ".join(missing))

    # The check itself must notice each kind of addition.
    grown = header.replace("} kvf_side;", "int new_field;\n} kvf_side;") + "#define KVF_NEW 1\nvoid kvf_new(void);"
    if sorted(unbound(grown, binding)) != ["KVF_NEW", "kvf_new", "kvf_side.new_field"]:
        sys.exit("this check no longer understands the header")


if __name__ == "__main__":
    main(*sys.argv[1:])
