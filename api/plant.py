"""Plants one change at a time in a copy of the checkout, and fails unless its check gives the right verdict."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
COPY = ROOT / "build/planted"
BREAK, ADDITION = ": BREAK.", ": addition."

HEADER = "include/kvferry.h"
TRANSFER_HPP = "include/kvferry/transfer.hpp"
TRANSFER_PY = "bindings/python/kvferry/_transfer.py"
TRANSFER_GO = "bindings/go/transfer.go"
TRANSFER_RS = "src/api/transfer.rs"
LOAD_RS = "src/bin/kvferry/load.rs"

# By make target: the file, what to replace there and by what, and what the check must then print.
PLANTS = {
    "check-api-c": [
        (HEADER, "kvf_file_flush(", "kvf_file_sync(", BREAK),
        (HEADER, "kvf_dtype_size(uint32_t", "kvf_dtype_size(uint64_t", BREAK),
        (HEADER, "KVF_TIER_FILE 4", "KVF_TIER_FILE 6", BREAK),
        (HEADER, "    const char *label;", "    uint64_t first;\n    const char *label;", BREAK),
        (HEADER, "} kvf_range;", "uint64_t step;\n} kvf_range;", BREAK),
        (HEADER, "} kvf_side;", "uint32_t last;\n} kvf_side;", "kvf_side has padding"),
        (HEADER, "} kvf_side;", "uint64_t last;\n} kvf_side;", ADDITION),
        (HEADER, "uint32_t reserved;\n} kvf_copy;", "uint32_t named;\n} kvf_copy;", ADDITION),
        (HEADER, "void kvf_error_free(", "void kvf_new(void);\nvoid kvf_error_free(", ADDITION),
    ],
    "check-api-cpp": [
        (TRANSFER_HPP, "Result<bool> poll() const", "Result<bool> poll()", BREAK),
        (TRANSFER_HPP, "wait(Timeout timeout = {})", "wait(Timeout timeout)", BREAK),
        (TRANSFER_HPP, "int32_t priority = 0;", "int first = 0;\nint32_t priority = 0;", BREAK),
        (TRANSFER_HPP, "*after = nullptr;", "*after = nullptr;\nint last = 0;", ADDITION),
        (TRANSFER_HPP, "cancel() const", "cancel(bool = false) const", ADDITION),
    ],
    "check-api-python": [
        (TRANSFER_PY, "def poll(self)", "def poll(self, needed)", BREAK),
        (TRANSFER_PY, "position: int, copy: int = 0", "position: int, *, copy: int = 0", BREAK),
        (TRANSFER_PY, "    held: bool\n", "", BREAK),
        (TRANSFER_PY, "def poll(self)", "def poll(self, optional=None)", ADDITION),
    ],
    "check-api-go": [
        (TRANSFER_GO, "Cancel() error", "Cancel(why ...string) error", BREAK),
        ("bindings/go/layout.go", "AxisDim   Axis = C.KVF_AXIS_DIM", "AxisDim Axis = 7", BREAK),
        (TRANSFER_GO, "\tPriority ", "\tNew int\n\tPriority ", ADDITION),
    ],
    "check-api-command": [
        (LOAD_RS, "    #[arg(long)]\n    list:", '    #[arg(long = "show")]\n    list:', BREAK),
        (LOAD_RS, "    #[arg(long)]\n    list:", "    #[arg(long, short)]\n    list:", ADDITION),
    ],
    "check-api-rust": [
        (TRANSFER_RS, "pub fn poll(", "pub(crate) fn poll(", BREAK),
        (TRANSFER_RS, "Transfer(Option<Arc<Progress>>)", "Transfer(Option<std::rc::Rc<Progress>>)", BREAK),
        ("src/layout/axis.rs", "    Dim = 6,", "    Dim = 6,\n    Seventh = 7,", BREAK),
        ("src/memory/buffer.rs", "    Remote = 5,", "    Remote = 5,\n    Sixth = 6,", ADDITION),
    ],
    "test-frozen": [
        ("src/ffi/probe.rs", "KVF_PATTERN_CONSTANT: u32 = 1", "KVF_PATTERN_CONSTANT: u32 = 4", "names no pattern"),
    ],
}


def copy_checkout() -> None:
    shutil.rmtree(COPY, ignore_errors=True)
    listed = subprocess.check_output(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=ROOT)
    for name in filter(None, listed.decode().split("\0")):
        (COPY / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, COPY / name)
    (COPY / ".tools").symlink_to(ROOT / ".tools")


def make(target: str) -> subprocess.CompletedProcess[str]:
    # In the checkout's own target folder, cargo would later take a planted library for a fresh one.
    environment = os.environ | {"CARGO_TARGET_DIR": str(ROOT / "build/planted-target")}
    command = ["make", "--silent", target]
    return subprocess.run(
        command, cwd=COPY, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def main(targets: list[str]) -> None:
    copy_checkout()
    for target in targets:
        if (done := make(target)).returncode:
            sys.exit(f"{done.stdout}\n{target} fails with nothing planted")
        for name, old, new, verdict in PLANTS[target]:
            original = (COPY / name).read_text()
            if old not in original:
                sys.exit(f"{name} no longer holds {old!r}; plant something else")
            (COPY / name).write_text(original.replace(old, new, 1))
            done = make(target)
            (COPY / name).write_text(original)
            if not done.returncode or verdict not in done.stdout:
                sys.exit(f"{done.stdout}\n{target} did not fail with {verdict!r} for {new!r}")
            print(f"{target}: {verdict.strip(':. ')} for {old!r} -> {new!r}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or list(PLANTS))
