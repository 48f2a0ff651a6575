#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut end = 0;
    let mut keep = |offset: u64, bytes: &[u8]| {
        assert!(offset >= end && data[offset as usize..].starts_with(bytes));
        end = offset + bytes.len() as u64;
        Ok(())
    };
    gpurun::excerpt::copy("libcublas.so.12".as_ref(), data.len() as u64, &mut &data[..], &mut keep).unwrap();
});
