"""Prints the facts of the C ABI, as the compiler lays it out. Usage: c.py HEADER"""

import sys
from collections.abc import Iterator

from clang.cindex import Cursor, CursorKind
from parse import parse


def struct_facts(struct: Cursor) -> Iterator[str]:
    fields, name, end = list(struct.type.get_fields()), struct.spelling, 0
    for field in fields:
        offset = field.get_field_offsetof() // 8
        if offset != end:
            break
        end += field.type.get_size()
        # A later release may give a reserved field a name.
        if field.spelling != "reserved":
            yield f"field {name} at {offset:04}: {field.spelling}, {field.type.spelling}"
    if end != struct.type.get_size():
        # Callers leave padding unset, so a later field could never use it.
        sys.exit(f"{name} has padding at byte {end}; fill it with a field named reserved")
    yield f"struct {name} can grow" if fields[0].spelling == "size" else f"struct {name} is fixed at {end} bytes"


def facts(header: str) -> Iterator[str]:
    for cursor in parse(header, "c", "-std=c99").get_children():
        name = cursor.spelling
        if not name.lower().startswith("kvf_"):
            continue
        if name.startswith("KVF_VERSION_"):
            # Each release changes the value, and that is no break.
            yield f"constant {name} follows the release"
        elif cursor.kind == CursorKind.MACRO_DEFINITION:
            yield f"constant {name} = {''.join(token.spelling for token in list(cursor.get_tokens())[1:])}"
        elif cursor.kind == CursorKind.FUNCTION_DECL:
            yield f"function {name}: {cursor.type.spelling}"
        elif cursor.kind == CursorKind.TYPEDEF_DECL:
            yield f"typedef {name} = {cursor.underlying_typedef_type.spelling}"
        elif cursor.kind == CursorKind.STRUCT_DECL and cursor.is_definition():
            yield from struct_facts(cursor)


if __name__ == "__main__":
    for fact in facts(sys.argv[1]):
        print(fact.replace("struct kvf_", "kvf_") if not fact.startswith(("struct", "typedef")) else fact)
