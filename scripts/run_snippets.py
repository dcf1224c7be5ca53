"""Runs the code in the README and the manual. Usage: run_snippets.py PREFIX [PAGE...]

A page's Python blocks run as one program. A block of C, C++, Go or Rust is built and run if it has
a `main`, and must otherwise be an excerpt of a source file that the tests build. A block under the
line `<!-- not run: REASON -->` is skipped.
"""

import os
import re
import shlex
import subprocess
import sys
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FENCE = re.compile(
    r"^(?: *<!-- not run: (?P<reason>[^\n]+) -->\n)? *```(?P<language>\w*)\n(?P<code>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)
SUFFIXES = {"c": [".c", ".h"], "cpp": [".cpp", ".hpp"], "go": [".go"], "rust": [".rs"]}
SOURCE_FOLDERS = ["bindings", "c_tests", "examples", "include", "src", "tests"]


@dataclass(frozen=True)
class Block:
    line: int
    language: str
    code: str
    reason_not_run: str | None


def blocks_of(page: Path) -> list[Block]:
    text = page.read_text()
    return [
        Block(
            text.count("\n", 0, found.start("code")),
            found["language"],
            textwrap.dedent(found["code"]),
            found["reason"],
        )
        for found in FENCE.finditer(text)
        if found["language"] in ("python", *SUFFIXES)
    ]


def is_excerpt(block: Block) -> bool:
    wanted = " ".join(block.code.split())
    return any(
        wanted in " ".join(source.read_text().split())
        for folder in SOURCE_FOLDERS
        for suffix in SUFFIXES[block.language]
        for source in (ROOT / folder).rglob(f"*{suffix}")
    )


def script_for(language: str, prefix: Path) -> tuple[str, str]:
    """The name of the source file, and the shell commands that build and run it."""
    root, libraries = shlex.quote(str(ROOT)), shlex.quote(str(prefix / "lib"))
    link = "-Wall -Werror $(pkg-config --cflags --libs kvferry) -pthread -o main"
    run = f"LD_LIBRARY_PATH={libraries} ./main"
    target = shlex.quote(str(ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug"))
    rustc = f"rustc --edition 2024 -L {target}/deps --extern kvferry={target}/libkvferry.rlib"
    go = f"go mod init snippet && go work init . {root}/bindings/go && go build -o main ."
    return {
        "python": ("main.py", f"{shlex.quote(sys.executable)} main.py"),
        "c": ("main.c", f"${{CC:-cc}} -std=c99 main.c {link} && {run}"),
        "cpp": ("main.cpp", f"${{CXX:-c++}} -std=c++17 main.cpp {link} && {run}"),
        "go": ("main.go", f"{go} && {run}"),
        "rust": ("main.rs", f"{rustc} main.rs && ./main"),
    }[language]


def failure_of(language: str, code: str, prefix: Path) -> str | None:
    name, script = script_for(language, prefix)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_text(code)
        done = subprocess.run(
            ["sh", "-c", script],
            cwd=folder,
            env=os.environ | {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=300,
            check=False,
        )
    return f"exit status {done.returncode}\n{done.stdout}" if done.returncode else None


def check_page(page: Path, prefix: Path) -> list[tuple[str, str | None]]:
    """Each thing that was checked, and its failure if it had one."""
    results = []
    python = ""
    for block in blocks_of(page):
        where = f"{page}:{block.line}"
        if block.reason_not_run:
            print(f"skipped: {where} ({block.reason_not_run})")
        elif block.language == "python":
            # Padding keeps the page's line numbers in a traceback.
            python += "\n" * (block.line - python.count("\n")) + block.code
        elif re.search(r"\bmain\(", block.code):
            results.append((where, failure_of(block.language, block.code, prefix)))
        else:
            stray = "it has no main, and is not an excerpt of any source file"
            results.append((where, None if is_excerpt(block) else stray))
    if python:
        results.append((f"{page}, Python", failure_of("python", python, prefix)))
    return results


def main() -> int:
    prefix = Path(sys.argv[1]).resolve()
    results = [result for page in sys.argv[2:] for result in check_page(Path(page), prefix)]
    for where, failure in results:
        print(f"FAILED: {where}: {failure}" if failure else f"passed: {where}")
    return 1 if not results or any(failure for _, failure in results) else 0


if __name__ == "__main__":
    sys.exit(main())
