"""Fails if imports form a cycle. Usage: check_imports.py SOURCE_FOLDER

No cycle may join the library's folders. Inside those that run transfers, none may join files either, and there an
import must name the file that defines the thing, since a re-export would hide a cycle. Tests are not looked at.
"""

import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

BY_FILE = {"api", "io", "metrics", "pipeline", "routes", "schedule", "steps", "transfer"}

Module = tuple[str, ...]


def expand(tree: str) -> Iterator[Module]:
    """The paths of a `use` tree such as `a::{b, c::{d, e}}`."""
    innermost = re.search(r"([\w:]*)\{([^{}]*)\}", tree)
    if not innermost:
        yield from (tuple(path.split("::")) for path in tree.split(",") if path)
        return
    paths = ",".join(innermost[1] + name for name in innermost[2].split(",") if name)
    yield from expand(tree[: innermost.start()] + paths + tree[innermost.end() :])


def paths_in(text: str) -> Iterator[Module]:
    code = re.sub(r"//.*", "", text.split("#[cfg(test)]\nmod tests {")[0])
    for tree in re.findall(r"\buse ([^;]*);", code):
        yield from expand(re.sub(r" as \w+|\s", "", tree))
    yield from (tuple(path.split("::")) for path in re.findall(r"\bcrate(?:::\w+)+", code))


def absolute(path: Module, within: Module) -> Module | None:
    if path[0] == "crate":
        return path[1:]
    if path[0] != "super":
        return None
    while path[0] == "super":
        path, within = path[1:], within[:-1]
    return within + path


def module_of(file: Path) -> Module:
    return file.parent.parts if file.stem in {"mod", "lib"} else (*file.parent.parts, file.stem)


def faults(source: Path) -> Iterator[str]:
    files = [file.relative_to(source) for file in source.rglob("*.rs")]
    texts = {
        module_of(file): (source / file).read_text()
        for file in files
        if file.parts[0] != "bin" and "tests" not in str(file) and file.stem != "model"
    }
    exported = {path[-1]: path for path in paths_in(texts.pop(()))}
    imports: dict[str, set[str]] = {}
    for module, text in texts.items():
        for path in filter(None, (absolute(path, module) for path in paths_in(text))):
            if module[0] in BY_FILE and (path[0] in exported or (path[0] in BY_FILE and path[:2] not in texts)):
                yield f"{'::'.join(module)} imports {'::'.join(path)}; name the file that defines it"
            target = exported.get(path[0], path)
            depth = 2 if target[0] == module[0] and module[0] in BY_FILE else 1
            if module[:depth] != target[:depth]:
                imports.setdefault("::".join(module[:depth]), set()).add("::".join(target[:depth]))
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as cycle:
        yield "imports form a cycle: " + " imports ".join(reversed(cycle.args[1]))


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(sys.argv[1]))) or None)
