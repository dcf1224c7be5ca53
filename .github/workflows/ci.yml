# Prepares a runner for .ci/run, which holds the checks and fetches the pinned tools.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      # Pinned, because clippy's warnings and rustdoc's JSON, which the API check reads, change between releases.
      RUSTUP_TOOLCHAIN: 1.95.0
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - name: Install Rust
        run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --component clippy,rustfmt

      - name: Install system packages
        run: |
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends g++ make pkg-config python3-venv iproute2 libssl-dev

      # scripts/with gets nvcc, Go, PyTorch and Python 3.10 through it.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none

      # The tools take 8 GiB, and the test of a large block file is skipped with less than 8 GiB free.
      - name: Make room on the disk
        run: sudo rm -rf /usr/local/lib/android

      # Without them the test of a dropped network link is skipped.
      - name: Allow user namespaces
        run: sudo sysctl --write kernel.apparmor_restrict_unprivileged_userns=0

      - run: .ci/run
