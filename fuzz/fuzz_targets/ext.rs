#![no_main]

use gpurun::Ext;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let Ok(tree) = Ext::open(gpurun_fuzz::region(data)) {
        gpurun_fuzz::explore(&tree);
    }
});
