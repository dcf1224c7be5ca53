# Fuzzing, and the limits. `make test-rust` runs the fuzz targets on seeded bytes, and the limits' tests.

FUZZ_TARGETS ?= $(basename $(notdir $(wildcard fuzz/targets/*.rs)))
FUZZ_SECONDS ?= 600

.PHONY: fuzz
fuzz: ## Fuzz each of FUZZ_TARGETS for FUZZ_SECONDS (600) under AddressSanitizer; needs a nightly Rust
	for target in $(FUZZ_TARGETS); do \
		scripts/with fuzz -- $(CARGO) +nightly fuzz run --dev --codegen-units 16 $$target -- \
			-max_total_time=$(FUZZ_SECONDS) -max_len=1024 -len_control=0 -timeout=60 -print_final_stats=1; \
	done

CALLGRIND_OUT := $(CURDIR)/build/limits/callgrind
CALLGRIND := valgrind --quiet --tool=callgrind --fair-sched=yes --callgrind-out-file=$(CALLGRIND_OUT) \
	--zero-before=measured --dump-after=measured

.PHONY: test-limits
test-limits: ## Refuse input past each limit, and grow jobs tenfold, counting instructions too; needs valgrind
	rm -rf build/limits && mkdir -p build/limits
	KVFERRY_CALLGRIND_OUT=$(CALLGRIND_OUT) $(CARGO) --config 'target."cfg(unix)".runner="$(CALLGRIND)"' \
		test --test limits -- --nocapture --test-threads 1
