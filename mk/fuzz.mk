# Fuzzing, and the limits. `make test-rust` runs the fuzz targets on seeded bytes.

TEST_TARGETS += test-calls test-limits

FUZZ_TARGETS ?= $(basename $(notdir $(wildcard fuzz/targets/*.rs)))
FUZZ_SECONDS ?= 600

# Leaks are looked for once, at exit: workers free memory late, which would start a search after most inputs.
.PHONY: fuzz
fuzz: ## Fuzz each of FUZZ_TARGETS for FUZZ_SECONDS (600) under AddressSanitizer; needs a nightly Rust
	cp Cargo.lock fuzz/
	for target in $(FUZZ_TARGETS); do \
		scripts/with fuzz -- $(CARGO) +nightly fuzz run --dev --codegen-units 16 $$target -- \
			-max_total_time=$(FUZZ_SECONDS) -max_len=1024 -len_control=0 -timeout=60 -detect_leaks=0 -print_final_stats=1; \
	done

test-calls: stage ## Run the fuzz target of the C calls on seeded bytes, under AddressSanitizer
	$(CXX) -std=c++17 -pthread -Wall -Wextra -Werror -fsanitize=address -I$(STAGE)/include \
		fuzz/calls/*.cpp fuzz/seeded_calls.cpp -L$(STAGE)/lib -Wl,-rpath,$(STAGE)/lib -lkvferry -o build/seeded_calls
	build/seeded_calls 0 300 2>build/seeded_calls.log || { tail -n 60 build/seeded_calls.log; false; }

CALLGRIND_OUT := $(CURDIR)/build/limits/callgrind
CALLGRIND := valgrind --quiet --tool=callgrind --fair-sched=yes --callgrind-out-file=$(CALLGRIND_OUT) \
	--zero-before=measured --dump-after=measured

# A square that allocates nothing shows only in the instructions, which a plain `cargo test` cannot count.
test-limits: ## Refuse input past each limit, and grow jobs tenfold, counting instructions too
	rm -rf build/limits && mkdir -p build/limits
	KVFERRY_CALLGRIND_OUT=$(CALLGRIND_OUT) scripts/with valgrind -- \
		$(CARGO) --config 'target."cfg(unix)".runner="$(CALLGRIND)"' test --test limits -- --nocapture --test-threads 1
