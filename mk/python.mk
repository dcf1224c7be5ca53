# The Python package in bindings/python.

LINT_TARGETS += lint-mypy

PYTHON_ABI := bindings/python/kvferry/_abi.py
PRINT_PYTHON_ABI := python3 bindings/python/generate.py include/kvferry.h \
	| scripts/with python -- ruff format --stdin-filename $(PYTHON_ABI)

.PHONY: python-abi
python-abi: ## Regenerate the Python declarations from include/kvferry.h
	@mkdir -p build
	$(PRINT_PYTHON_ABI) >build/_abi.py
	mv build/_abi.py $(PYTHON_ABI)

lint-mypy:
	scripts/with python -- mypy
