//! Links the kernels' address arithmetic, built for the host. `src/steps/host_kernel_tests.rs` declares and calls it.
