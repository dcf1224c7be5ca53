# The record of every interface in api/record, and the frozen C programs.
# See "Changing an interface" in docs/development.md.

APIS := c cpp rust python go command
API_CHECKS := $(APIS:%=check-api-%)
LINT_TARGETS += $(API_CHECKS)
TEST_TARGETS += test-frozen

API_COMPARE := python3 api/compare.py
RUST_LISTER := $(TARGET_DIR)/api/debug/list-rust-api

# Each of these prints one interface's facts.
list_c = scripts/with libclang -- python api/list/c.py include/kvferry.h
list_cpp = scripts/with libclang -- python api/list/cpp.py include/kvferry.hpp
list_rust = python3 api/list/rust.py $(RUST_LISTER) $(TARGET_DIR)/doc/kvferry.json
list_python = $(WITH_KVFERRY) python3 api/list/python.py
list_go = $(call with_go,$(STAGE)) bash -c \
	'go run api/list/go/main.go $$(go list -C bindings/go -export -f {{.Export}})'
list_command = python3 api/list/command.py $(STAGE)/bin/kvferry

.PHONY: api check-api rust-json test-api-checks
check-api: $(API_CHECKS) ## Fail if an interface differs from its record, and say whether that is a break

api: ## Record additions to every interface in api/record; a break is refused
	$(MAKE) check-api API_COMPARE="$(API_COMPARE) --write"

$(API_CHECKS): check-api-%:
	$(list_$*) | $(API_COMPARE) api/record/$*.txt

check-api-python check-api-go check-api-command: stage
check-api-rust: rust-json

rust-json:
	$(CARGO) build --quiet --locked --manifest-path api/list/rust/Cargo.toml --target-dir $(TARGET_DIR)/api
	RUSTDOC=$(CURDIR)/api/list/rust/rustdoc-json $(CARGO) rustdoc --quiet --lib

test-api-checks: ## Plant breaks and additions in a copy of each interface, and see that the checks tell them apart
	python3 api/plant.py

test-frozen: stage simgpu ## Run the C programs that were written against each release's header
	for release in api/frozen-*; do \
		$(CC) -std=c99 -Wall -Wextra -Werror $$release/program.c -L$(STAGE)/lib -l:libkvferry.so.0 \
			-Wl,-rpath,$(STAGE)/lib,-z,now -o build/frozen; \
		scripts/with nixl -- build/frozen; \
		scripts/with nixl -- $(ON_SIMGPU) build/frozen gpu; \
	done
