# The packages in dist/, and the checks that each way of installing works outside the checkout.

TEST_TARGETS += test-cmake test-snippets
DIST_TARGETS += dist-tarball dist-wheel

# zig links against this old glibc, whatever the machine has.
GLIBC := 2.28
MACHINE := $(shell uname -m)
PORTABLE := $(TARGET_DIR)/$(MACHINE)-unknown-linux-gnu/release

.PHONY: portable test-packages
portable:
	scripts/with zig -- $(CARGO) zigbuild --release --locked --target $(MACHINE)-unknown-linux-gnu.$(GLIBC)

dist-tarball: portable
	scripts/dist tarball "$(PORTABLE)"

dist-wheel: portable
	scripts/with zig python -- scripts/dist wheel "$(PORTABLE)" manylinux_$(subst .,_,$(GLIBC))_$(MACHINE)

test-cmake: ## Build a user's CMake project, with this checkout as its subdirectory
	scripts/with python -- scripts/try_package cmake-subdirectory

test-snippets: stage ## Run the code in the README and the manual
	PYTHONPATH="$(CURDIR)/bindings/python" KVFERRY_LIBRARY="$(STAGE)/lib/libkvferry.so" \
		scripts/with go torch -- python scripts/run_snippets.py "$(STAGE)" $(wildcard README.md docs/*.md)

test-packages: dist ## Install in every way outside the checkout (slow: several release builds)
	for way in wheel tarball pip-git cargo-git cargo-package cmake-git; do \
		scripts/with python -- scripts/try_package $$way; \
	done
	scripts/with go -- scripts/try_package go
