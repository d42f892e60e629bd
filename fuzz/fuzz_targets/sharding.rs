#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    markstep_fuzz::sharding::sharded_equals_the_interpreter(bytes);
});
