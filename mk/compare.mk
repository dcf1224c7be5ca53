# The comparison with SGLang's HiCache kernels, the driver's batch call, kvbm-kernels and PyTorch.

TEST_TARGETS += test-compare
BUNDLE_TARGETS += bundle-compare

PEERS := $(CURDIR)/build/peers
PEER_LIBRARIES := $(PEERS)/libkvbm_kernels.so $(PEERS)/libsglang_hicache.so
PYTHON ?= python3

# $(call build_libcompare,prefix of kvferry,folder)
build_libcompare = mkdir -p $(2) && $(CC) -O2 -Wall -Werror -shared -fPIC benches/compare/ours.c \
	-I$(1)/include -L$(1)/lib -lkvferry -Wl,-rpath,$(1)/lib -o $(2)/libcompare.so

$(PEERS)/libkvbm_kernels.so: benches/compare/build_kvbm
	scripts/with cuda-recent -- $< $@

$(PEERS)/libsglang_hicache.so: benches/compare/build_sglang benches/compare/sglang.cu
	scripts/with python cuda-recent -- $< $@

.PHONY: compare
compare: $(PEER_LIBRARIES) ## Compare with the peers, on PYTHON's PyTorch, and draw a chart (CASES chooses some)
	$(MAKE) stage PROFILE=release
	$(call build_libcompare,$(STAGE),$(PEERS))
	set -f; $(PYTHON) benches/compare/compare.py --libraries $(PEERS) --chart build/comparison.svg $(CASES) \
		| tee build/comparison.jsonl

test-compare: stage ## Check that the comparison runs and finds no wrong byte, on the CPU
	$(call build_libcompare,$(STAGE),$(PEERS))
	scripts/with torch -- python benches/compare/compare.py --libraries $(PEERS) \
		--chart $(PEERS)/check.svg --max-blocks 4 one_token >/dev/null

# Each peer holds a copy of the CUDA runtime, so they travel compressed.
bundle-compare: bundle-core $(PEER_LIBRARIES)
	$(call build_libcompare,$(BUNDLE),$(BUNDLE)/lib)
	for peer in $(PEER_LIBRARIES); do \
		if [[ -f $$peer ]]; then gzip -9nc $$peer >$(BUNDLE)/lib/$${peer##*/}.gz; fi; \
	done

.PHONY: bench-submit
bench-submit: simgpu ## Count the instructions of a warm one-block submit, on the simulated driver
	$(MAKE) stage PROFILE=release
	$(CC) -O2 -Wall -Werror benches/submit_cost/submit.c -I$(STAGE)/include -L$(STAGE)/lib -lkvferry \
		-Wl,-rpath,$(STAGE)/lib -o build/submit_cost
	$(ON_SIMGPU) scripts/with valgrind -- benches/submit_cost/count build/submit_cost
