# Real models' caches, for the benchmarks of packed pools.

BUNDLE_TARGETS += bundle-sample

SAMPLE := $(CURDIR)/build/sample.bf16

$(SAMPLE): benches/real_cache.py | stage
	$(WITH_KVFERRY) scripts/with torch -- python $< --sample $@

bundle-sample: $(SAMPLE)
	cp $< $(BUNDLE)

.PHONY: bench-packed bench-packed-sizes
bench-packed: release $(SAMPLE) ## Measure packed pools on a real model's cache
	$(TARGET_DIR)/release/kvferry bench --sample $(SAMPLE) \
		$(addprefix --case packed_,size offload onboard by_layer budget random cpu)

bench-packed-sizes: stage ## Print how well two real models' caches pack, in each dtype
	$(WITH_KVFERRY) scripts/with torch -- python benches/real_cache.py
