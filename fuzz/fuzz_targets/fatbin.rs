#![no_main]

use gpurun::format::elf::Contents;
use gpurun::format::fatbin::{self, Container};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let _ = fatbin::compiler_release(data);
    if let Ok(container) = Container::read(Contents::of_bytes(data), 0, u64::MAX) {
        let _ = container.sample.map(|payload| payload.origin(Contents::of_bytes(data)));
    }
});
