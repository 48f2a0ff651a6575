#![no_main]

use gpurun::Cache;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let Ok(cache) = Cache::parse(data) {
        let written = cache.to_bytes();
        let again = Cache::parse(&written).expect("a cache that was written can be read");
        assert!(cache.find("libc.so.6".as_ref()).eq(again.find("libc.so.6".as_ref())));
    }
});
