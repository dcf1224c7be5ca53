# `make help` lists the targets. Each part of the project adds its own in mk/.

SHELL := bash
.SHELLFLAGS := -eu -o pipefail -c
.DELETE_ON_ERROR:
.DEFAULT_GOAL := release
MAKEFLAGS += --no-builtin-rules --no-print-directory

CARGO ?= cargo
PREFIX ?= /usr/local
PROFILE ?= dev

TARGET_DIR := $(abspath $(or $(CARGO_TARGET_DIR),target))
STAGE := $(CURDIR)/build/stage
BUNDLE := $(CURDIR)/build/gpu-bundle
SIMGPU := $(CURDIR)/build/simgpu
ON_SIMGPU := env LD_LIBRARY_PATH=$(SIMGPU)$(if $(LD_LIBRARY_PATH),:$(LD_LIBRARY_PATH)) KVFERRY_REQUIRE_GPU=1
VERSION := $(shell scripts/version)

TEST_TARGETS := test-rust test-rust-simgpu
ENGINE_TEST_TARGETS :=
LINT_TARGETS := lint-rust lint-rustdoc lint-imports lint-ruff lint-header check-header check-ptx
BUNDLE_TARGETS :=
DIST_TARGETS :=

include $(sort $(wildcard mk/*.mk))

.PHONY: release install stage test test-library test-engines lint dist clean help header ptx
.PHONY: $(TEST_TARGETS) $(ENGINE_TEST_TARGETS) $(LINT_TARGETS) $(BUNDLE_TARGETS) $(DIST_TARGETS)

release: ## Build the libraries and the command in target/release
	$(CARGO) build --release

install: release ## Install the libraries, headers, packages and command under PREFIX
	scripts/install "$(TARGET_DIR)/release" "$(DESTDIR)$(PREFIX)"

stage: ## Install a PROFILE (dev or release) build under build/stage, for the tests
	$(CARGO) build --profile $(PROFILE)
	scripts/install "$(TARGET_DIR)/$(PROFILE:dev=debug)" "$(STAGE)"

# Either half mostly leaves a core free, so the two run at once, each with its targets in turn. Neither may stage the
# library again under the other.
test: stage ## Run every test that needs no GPU
	echo test-library test-engines | xargs -n 1 -P 2 $(MAKE) --assume-old=stage

test-library: $(TEST_TARGETS) ## Run the half of `make test` that needs no engine

test-engines: $(ENGINE_TEST_TARGETS) ## Run the half of `make test` that is in vLLM and SGLang

test-rust: ## Run the Rust tests on this machine's driver, if it has one
	$(CARGO) test

test-rust-simgpu: simgpu ## Run the Rust tests on the simulated driver
	$(ON_SIMGPU) $(CARGO) test --tests

lint: $(LINT_TARGETS) ## Run the formatters' checks, the linters and the freshness checks

lint-rust:
	$(CARGO) fmt --check
	$(CARGO) clippy --all-targets -- -D warnings

# With the private items, because most comments are on those, and all that the header is made from.
lint-rustdoc:
	RUSTDOCFLAGS="-D warnings" $(CARGO) doc --no-deps --document-private-items

lint-imports:
	python3 scripts/check_imports.py src

lint-ruff:
	scripts/with python -- ruff check .
	scripts/with python -- ruff format --check .

header: ## Regenerate include/kvferry.h from src/ffi and the version in Cargo.toml
	scripts/with cbindgen -- scripts/generate header

lint-header:
	python3 scripts/check_header_comments.py include/kvferry.h

check-header:
	scripts/with cbindgen -- scripts/generate --check header

ptx: ## Regenerate kernels/*.ptx from kernels/*.cu
	scripts/with cuda -- scripts/generate ptx

check-ptx:
	scripts/with cuda -- scripts/generate --check ptx

dist: $(DIST_TARGETS) ## Write the wheel and the tarball into dist/

clean: ## Remove what was built, but not the fetched tools
	rm -rf build dist
	$(CARGO) clean

help: ## List the targets
	@sed -nE 's/^([a-z-]+):.*## (.*)/\1\t\2/p' $(MAKEFILE_LIST) | sort | expand -t 22
