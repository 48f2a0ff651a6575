#![no_main]

use gpurun::{Container, Contents, compiler_release};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let _ = compiler_release(data);
    if let Ok(container) = Container::read(Contents::of_bytes(data), 0, u64::MAX) {
        let _ = container.sample.map(|payload| payload.origin(Contents::of_bytes(data)));
    }
});
