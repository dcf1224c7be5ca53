# One folder that runs the GPU tests and benchmarks on a machine with no Rust and no network.

BUNDLE_TARGETS += bundle-core bundle-tests
BUNDLE_LIMIT_MIB := 56

# $(call check_bundle_size,folder)
check_bundle_size = @size=$$(du -sm --apparent-size $(1) | cut -f1); echo "$(1): $$size MiB"; \
	(( size < $(BUNDLE_LIMIT_MIB) )) || { echo "the limit is $(BUNDLE_LIMIT_MIB) MiB" >&2; exit 1; }

.PHONY: gpu-bundle
gpu-bundle: ## Build build/gpu-bundle, whose `run` script needs only a GPU
	rm -rf $(BUNDLE)
	mkdir -p $(BUNDLE)/{bin,lib,wheels}
	$(MAKE) $(BUNDLE_TARGETS)
	$(call check_bundle_size,$(BUNDLE))

bundle-core: release
	scripts/install $(TARGET_DIR)/release $(BUNDLE)
	rm $(BUNDLE)/lib/libkvferry.a
	strip $(BUNDLE)/bin/kvferry $(BUNDLE)/lib/libkvferry.so.$(VERSION)
	cp -r scripts/bundle/{run,steps} $(wildcard benches examples) $(BUNDLE)

bundle-tests:
	$(CARGO) test --no-run --message-format=json-render-diagnostics \
		| scripts/bundle/pack_tests.py $(BUNDLE)/tests.tar.xz

.PHONY: test-gpu test-gpu-sanitizers
test-gpu: gpu-bundle ## Run the Rust, C, C++, Go and Python tests on this machine's GPU
	$(BUNDLE)/run tests c native load-rank python python-examples processes

test-gpu-sanitizers: gpu-bundle ## Run the GPU tests under compute-sanitizer's memcheck, racecheck and initcheck
	$(BUNDLE)/run sanitizer
