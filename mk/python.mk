# The Python package in bindings/python.

TEST_TARGETS += test-python test-python-torch test-python-310 test-python-examples
LINT_TARGETS += lint-mypy check-python-abi
BUNDLE_TARGETS += bundle-python

# A command prefix that makes `import kvferry` find the checkout's package and the staged library.
WITH_KVFERRY := env PYTHONPATH=$(CURDIR)/bindings/python KVFERRY_LIBRARY=$(STAGE)/lib/libkvferry.so
PYTEST := python -m pytest -q -rs
PYTHON_ABI := bindings/python/kvferry/_abi.py
PRINT_PYTHON_ABI := python3 bindings/python/generate.py include/kvferry.h \
	| scripts/with python -- ruff format --stdin-filename $(PYTHON_ABI)

test-python: stage simgpu ## Test the Python package, on this machine's driver and on the simulated one
	$(WITH_KVFERRY) scripts/with python nixl -- $(PYTEST)
	$(WITH_KVFERRY) $(ON_SIMGPU) scripts/with python -- $(PYTEST) -m gpu

test-python-torch: stage ## Test the Python package with PyTorch
	$(WITH_KVFERRY) scripts/with torch -- $(PYTEST) bindings/python/tests/*torch*.py bindings/python/tests/test_plugin_weights.py

test-python-310: stage ## Test the Python package on the oldest Python, and with JAX
	$(WITH_KVFERRY) scripts/with python310 -- $(PYTEST)

test-python-examples: stage ## Run the Python examples, which download a small model
	for example in first real_model packed layer_by_layer load_into store_shards; do \
		$(WITH_KVFERRY) scripts/with torch -- python examples/python/$$example.py; \
	done

.PHONY: bench-python python-abi
bench-python: release ## Measure what Python adds to a one-block copy
	$(WITH_KVFERRY) KVFERRY_LIBRARY=$(TARGET_DIR)/release/libkvferry.so python3 benches/python_overhead.py

python-abi: ## Regenerate the Python declarations from include/kvferry.h
	@mkdir -p build
	$(PRINT_PYTHON_ABI) >build/_abi.py
	mv build/_abi.py $(PYTHON_ABI)

check-python-abi:
	$(PRINT_PYTHON_ABI) | diff -u $(PYTHON_ABI) - || { echo "run make python-abi" >&2; exit 1; }

lint-mypy:
	scripts/with python -- mypy

bundle-python: bundle-core
	KVFERRY_BUILT=$(TARGET_DIR)/release scripts/with python -- python -m build --wheel --outdir $(BUNDLE)/wheels
	install -D -t $(BUNDLE)/python-tests bindings/python/tests/*.py
