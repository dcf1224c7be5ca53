# Transfers between processes. `make test-rust` skips what needs NIXL; this target installs it.

TEST_TARGETS += test-remote test-remote-example

test-remote: simgpu ## Install NIXL, and run real processes over loopback
	scripts/with nixl -- $(CARGO) test --lib remote::session
	scripts/with nixl -- $(ON_SIMGPU) $(CARGO) test --test remote
	scripts/with nixl -- $(ON_SIMGPU) $(CARGO) test --test packed network
	scripts/with nixl -- $(CARGO) test --test command nixl
	UCX_MM_ERROR_HANDLING=y scripts/with nixl -- $(CARGO) test --test remote -- may_differ larger_than_a_slot

test-remote-example: stage ## Prefill a real model in one process, and fetch its heads from two others
	$(WITH_KVFERRY) scripts/with torch nixl -- python examples/python/disaggregated.py
	$(WITH_KVFERRY) scripts/with torch nixl -- python tests/remote/after_pytorch.py

BUNDLE_TARGETS += bundle-processes

bundle-processes:
	install -D tests/remote/pytorch.py $(BUNDLE)/processes/pytorch.py
