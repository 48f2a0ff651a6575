#![no_main]

use gpurun::{Values, parse};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = parse(text, &Values::from([("NAME".into(), "value".into())]));
});
