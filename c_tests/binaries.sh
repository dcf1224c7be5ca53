#!/usr/bin/env bash
# Usage: binaries.sh PREFIX. Checks what the installed libraries export and need.
set -euo pipefail
shared=$1/lib/libkvferry.so

declared() { sed -n 's/^[a-z].*[ *]\(kvf_[a-z0-9_]*\)(.*/\1/p' "$1/include/kvferry.h" | sort; }
names() { awk 'NF == 3 {print $3}' | sort; }

diff <(declared "$1") <(nm -D --defined-only "$shared" | names)
diff <(declared "$1") <(nm --extern-only --defined-only "$1/lib/libkvferry.a" | names)
dynamic=$(readelf -d "$shared")
grep -q 'SONAME.*\[libkvferry\.so\.0\]' <<<"$dynamic"
# Each of these prints what it objects to.
if grep NEEDED <<<"$dynamic" | grep -vE '\[(lib(c|m|dl|rt|pthread|gcc_s)\.so|ld-linux)'; then exit 1; fi
if grep -E 'RPATH|RUNPATH|TEXTREL' <<<"$dynamic"; then exit 1; fi
