# Threads and processes: the soak, the model checks, and life as a guest.

.PHONY: soak
SOAK_SECONDS ?= 600
soak: simgpu ## Submit, wait, cancel and free from 32 threads for SOAK_SECONDS (600), on the simulated driver
	$(ON_SIMGPU) KVFERRY_SOAK_SECONDS=$(SOAK_SECONDS) $(CARGO) test --test soak
