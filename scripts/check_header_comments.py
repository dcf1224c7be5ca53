"""Fails unless the C header documents everything that it declares. Usage: check_header_comments.py HEADER

Each function, type, field and constant needs a comment right above it. That of a function or a callback must also name
each parameter, in backticks. The comments come from src/ffi, by `make header`.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# The header's opening comment explains these once for all.
COMMON_FIELDS = {"size", "reserved"}
COMMON_PARAMETER = "struct kvf_error **error"

COMMENT = r"^(?P<comment>(?: *//.*\n)*)"
FUNCTION = COMMENT + r"\w[\w *]*[ *](?P<name>kvf_\w+)\((?P<parameters>[^)]*)\);"
CALLBACK = COMMENT + r"typedef [\w *]+\(\*(?P<name>\w+)\)\((?P<parameters>[^)]*)\);"
STRUCT = COMMENT + r"typedef struct (?P<name>\w+) \{\n(?P<fields>(?: .*\n)*)\}"
FIELD = COMMENT + r" +\w[\w *]*[ *](?P<name>\w+)(?:\[\w+\])?;"
ALIAS = COMMENT + r"typedef [\w ]+ (?P<name>\w+);"
CONSTANT = COMMENT + r"#define (?P<name>KVF_\w+)"

# One fault of each kind, and what the check must say of them.
PLANTED = """
#define KVF_BARE 1
typedef struct kvf_opaque kvf_opaque;
typedef struct kvf_plain {
    size_t size;
    // Documented.
    uint32_t first;
    char second[8];
} kvf_plain;
// Takes user_data.
typedef void (*kvf_hook)(void *user_data);
const char *kvf_bare(void);
// Reads `byte_count`.
int kvf_partial(size_t byte_count,
                size_t count,
                struct kvf_error **error);
// The error.
typedef struct kvf_error kvf_error;
// An array.
typedef int kvf_pair[2];
"""
PLANTED_FAULTS = [
    "KVF_BARE has no comment",
    "kvf_bare has no comment",
    "kvf_hook does not name `user_data`",
    "kvf_opaque has no comment",
    "kvf_pair is declared in a form that this check cannot read",
    "kvf_partial does not name `count`",
    "kvf_plain has no comment",
    "kvf_plain.second has no comment",
]


def matches(pattern: str, text: str) -> list[re.Match[str]]:
    return list(re.finditer(pattern, text, re.MULTILINE))


def has_comment(item: re.Match[str]) -> bool:
    return re.search(r"\w", item["comment"]) is not None


def parameter_names(function: re.Match[str]) -> Iterator[str]:
    for parameter in function["parameters"].split(","):
        if parameter.strip() not in ("void", COMMON_PARAMETER):
            yield re.findall(r"\w+", parameter)[-1]


def faults(header: str) -> Iterator[str]:
    functions = matches(FUNCTION, header) + matches(CALLBACK, header)
    structs = matches(STRUCT, header)
    items = functions + structs + matches(ALIAS, header) + matches(CONSTANT, header)
    for item in items:
        if not has_comment(item):
            yield f"{item['name']} has no comment"
    for function in filter(has_comment, functions):
        for name in parameter_names(function):
            if f"`{name}`" not in function["comment"]:
                yield f"{function['name']} does not name `{name}`"
    for struct in structs:
        for field in matches(FIELD, struct["fields"]):
            if field["name"] not in COMMON_FIELDS and not has_comment(field):
                yield f"{struct['name']}.{field['name']} has no comment"

    # A declaration in a form that no pattern knows must not pass unseen.
    code = re.sub(r"/\*.*?\*/|//[^\n]*", "", header, flags=re.DOTALL)
    for name in set(re.findall(r"\bkvf_\w+", code)) - {item["name"] for item in items}:
        yield f"{name} is declared in a form that this check cannot read"


def main(path: str) -> None:
    if sorted(faults(PLANTED)) != PLANTED_FAULTS:
        sys.exit("this check no longer finds the faults that are planted in it")
    if found := sorted(faults(Path(path).read_text())):
        sys.exit("".join(f"{path}: {fault}\n" for fault in found) + "Document these in src/ffi, and run 'make header'.")


if __name__ == "__main__":
    main(sys.argv[1])
