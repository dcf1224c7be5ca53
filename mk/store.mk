# The store's processes. `make test-rust` runs each of these briefly.

.PHONY: soak-store
soak-store: ## Put, get and evict from four processes for SOAK_SECONDS (600)
	KVFERRY_SOAK_SECONDS=$(SOAK_SECONDS) $(CARGO) test --test store_processes soak::

.PHONY: test-store-kills
test-store-kills: ## Kill and stop the store's processes at random, on twenty times as many seeds
	KVFERRY_SEEDS=$${KVFERRY_SEEDS:-20} $(CARGO) test --lib store::index::
	KVFERRY_SEEDS=$${KVFERRY_SEEDS:-20} $(CARGO) test --test store_processes model::
