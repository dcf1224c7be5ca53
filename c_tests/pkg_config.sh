#!/usr/bin/env bash
# Usage: pkg_config.sh PREFIX SOURCE. Builds and runs a program through pkg-config, shared and static.
set -euo pipefail
export PKG_CONFIG_PATH=$1/lib/pkgconfig

read -ra flags < <(pkg-config --cflags --libs kvferry)
"${CC:-cc}" "$2" "${flags[@]}" -o pkg_config_shared
LD_LIBRARY_PATH=$1/lib ./pkg_config_shared

read -ra flags < <(pkg-config --static --cflags --libs kvferry)
"${CC:-cc}" "$2" "${flags[@]/-lkvferry/-l:libkvferry.a}" -o pkg_config_static
./pkg_config_static

[[ $("$1/bin/kvferry" --version) == *"$(pkg-config --modversion kvferry)" ]]
