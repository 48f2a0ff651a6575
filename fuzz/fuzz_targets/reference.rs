#![no_main]

use gpurun::store::Source;
use gpurun::store::reference::Reference;

libfuzzer_sys::fuzz_target!(|text: &str| {
    // Nothing is ever fetched.
    let _ = (Reference::parse(text), Source::parse(text.as_ref()));
});
