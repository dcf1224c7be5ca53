# `make test-rust-simgpu` runs a share of these cases.

.PHONY: test-failures
test-failures: simgpu ## Fail each driver call, system call and large allocation of every route, in turn
	scripts/with nixl -- $(ON_SIMGPU) KVFERRY_FAILURES="$${KVFERRY_FAILURES:-all}" $(CARGO) test --test failures
