#![no_main]

// Linked for its C functions, which the C++ in `calls/` calls through the header.
extern crate kvferry;

#[link(name = "calls", kind = "static")]
#[link(name = "stdc++")]
unsafe extern "C" {
    fn run_calls(data: *const u8, count: usize) -> i32;
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    // SAFETY: it only reads these bytes.
    unsafe { run_calls(data.as_ptr(), data.len()) };
});
