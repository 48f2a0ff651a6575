#![no_main]

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use gpurun::Bind;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let _ = (Bind::parse_list(OsStr::from_bytes(data)), Bind::parse_mounts(OsStr::from_bytes(data)));
});
