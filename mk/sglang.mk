# The storage back end in real SGLang, on the CPU.

ENGINE_TEST_TARGETS += test-sglang-ci

TEST_SGLANG = $(WITH_KVFERRY) scripts/with sglang -- $(PYTEST) --timeout 600 tests/sglang

.PHONY: test-sglang
test-sglang: stage ## Test the SGLang back end, with its real pools and in its real server
	$(TEST_SGLANG)

test-sglang-ci: stage ## Run CI's share of test-sglang
	$(TEST_SGLANG) -m "not exhaustive"
