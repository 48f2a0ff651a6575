#![no_main]

use gpurun::format::squashfs::read::Squashfs;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let Ok(tree) = Squashfs::open(gpurun_fuzz::region(data)) {
        gpurun_fuzz::explore(&tree);
    }
});
