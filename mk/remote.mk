# Transfers between processes. `make test-rust` skips what needs NIXL; this target installs it.

TEST_TARGETS += test-remote

test-remote: simgpu ## Install NIXL, and run real processes over loopback
	scripts/with nixl -- $(CARGO) test --lib remote::session
	scripts/with nixl -- $(ON_SIMGPU) $(CARGO) test --test remote

BUNDLE_TARGETS += bundle-processes

bundle-processes:
	install -D tests/remote/pytorch.py $(BUNDLE)/processes/pytorch.py
