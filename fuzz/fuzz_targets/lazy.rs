#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    markstep_fuzz::packs::lazy_equals_the_interpreter(bytes);
    markstep_fuzz::packs::training_equals_op_by_op(bytes);
});
