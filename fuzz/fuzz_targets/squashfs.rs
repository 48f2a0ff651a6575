#![no_main]

use gpurun::Squashfs;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let Ok(tree) = Squashfs::open(gpurun_fuzz::region(data)) {
        gpurun_fuzz::explore(&tree);
    }
});
