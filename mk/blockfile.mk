# Block files. Their Rust tests run with the rest.

TEST_TARGETS += test-restart

test-restart: stage ## Save a small model's cache in a file, and go on from it in a new process
	$(WITH_KVFERRY) scripts/with torch -- python examples/python/restart.py

.PHONY: test-crashes
test-crashes: ## Run the crash tests of block files and stores at full length
	KVFERRY_SCHEDULES=10000 $(CARGO) test --lib blockfile::tests::crashes -- --nocapture
	KVFERRY_KILLS=200 $(CARGO) test --test blockfile killed_writers -- --nocapture
	KVFERRY_SCHEDULES=5000 $(CARGO) test --lib store::tests::crashes -- --nocapture
