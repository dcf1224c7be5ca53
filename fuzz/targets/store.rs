#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    _ = kvferry_fuzz::store::run(data);
});
