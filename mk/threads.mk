# Threads and processes: the soak, the model checks, and life as a guest.

.PHONY: soak
SOAK_SECONDS ?= 600
soak: simgpu ## Submit, wait, cancel and free from 32 threads for SOAK_SECONDS (600), on the simulated driver
	$(ON_SIMGPU) KVFERRY_SOAK_SECONDS=$(SOAK_SECONDS) $(CARGO) test --test soak

TEST_TARGETS += test-models
LINT_TARGETS += lint-models

test-models: simgpu ## Run the staging pool and the transfer states under shuttle's schedulers
	$(ON_SIMGPU) $(CARGO) test --lib --features model-check ::model::

.PHONY: model-check
model-check: ## Run test-models with ten times as many schedules
	KVFERRY_SEEDS=$${KVFERRY_SEEDS:-10} $(MAKE) test-models

lint-models:
	$(CARGO) clippy --lib --profile test --features model-check -- -D warnings

TEST_TARGETS += test-fork
GUEST := $(CURDIR)/build/guest
ON_STAGE := -Ic_tests -I$(STAGE)/include -L$(STAGE)/lib -Wl,-rpath,$(STAGE)/lib

test-fork: stage simgpu ## Fork beside threads that are busy in the library
	mkdir -p $(GUEST)
	$(CC) -Wall -Wextra -Werror tests/guest/fork.c $(ON_STAGE) -lkvferry -pthread -o $(GUEST)/fork
	$(GUEST)/fork
	$(ON_SIMGPU) $(GUEST)/fork gpu

# `make test` runs each of these among its other targets.
.PHONY: test-guest
test-guest: test-fork ## Test dlclose, fork, exit, signals, low limits and callbacks, on the simulated driver
	$(ON_SIMGPU) $(CARGO) test --test guest
	$(ON_SIMGPU) $(CARGO) test --test transfers guest::
	$(CC) c_tests/guest.c $(ON_STAGE) -lkvferry -ldl -o $(GUEST)/guest
	$(ON_SIMGPU) $(GUEST)/guest gpu
	$(CC) c_tests/unload.c $(ON_STAGE) -ldl -pthread -o $(GUEST)/unload
	$(GUEST)/unload $(STAGE)/lib/libkvferry.so
	$(WITH_KVFERRY) $(ON_SIMGPU) scripts/with python -- $(PYTEST) bindings/python/tests/test_waiting.py
