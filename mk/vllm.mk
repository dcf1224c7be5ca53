# The connector in real vLLM, on the CPU.

ENGINE_TEST_TARGETS += test-vllm-ci

# Or vllm-newest.
VLLM ?= vllm
TEST_VLLM = $(WITH_KVFERRY) scripts/with $(VLLM) -- $(PYTEST) --timeout 600 tests/vllm

.PHONY: test-vllm
test-vllm: stage ## Test the vLLM connector in real engines, which download a small model
	$(TEST_VLLM)

test-vllm-ci: stage ## Run CI's share of test-vllm
	$(TEST_VLLM) -m "not exhaustive"
