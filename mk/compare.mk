# The comparison with kvbm-kernels and PyTorch.

TEST_TARGETS += test-compare
BUNDLE_TARGETS += bundle-compare

PEERS := $(CURDIR)/build/peers
PYTHON ?= python3

# $(call build_libcompare,prefix of kvferry,folder)
build_libcompare = mkdir -p $(2) && $(CC) -O2 -Wall -Werror -shared -fPIC benches/compare/ours.c \
	-I$(1)/include -L$(1)/lib -lkvferry -Wl,-rpath,$(1)/lib -o $(2)/libcompare.so

$(PEERS)/libkvbm_kernels.so: benches/compare/build_kvbm
	scripts/with cuda-recent -- $< $@

.PHONY: compare
compare: $(PEERS)/libkvbm_kernels.so ## Compare with the peers, on PYTHON's PyTorch, and draw a chart
	$(MAKE) stage PROFILE=release
	$(call build_libcompare,$(STAGE),$(PEERS))
	$(PYTHON) benches/compare/compare.py --libraries $(PEERS) --chart build/comparison.svg \
		| tee build/comparison.jsonl

test-compare: stage ## Check that the comparison runs and finds no wrong byte, on the CPU
	$(call build_libcompare,$(STAGE),$(PEERS))
	scripts/with torch -- python benches/compare/compare.py --libraries $(PEERS) \
		--chart $(PEERS)/check.svg --max-blocks 4 one_token >/dev/null

bundle-compare: bundle-core $(PEERS)/libkvbm_kernels.so
	$(call build_libcompare,$(BUNDLE),$(BUNDLE)/lib)
	if [[ -f $(PEERS)/libkvbm_kernels.so ]]; then cp $(PEERS)/libkvbm_kernels.so $(BUNDLE)/lib; fi
