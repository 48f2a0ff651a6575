#![no_main]

use std::io::Write;

use gpurun::{Image, Metadata, Volume};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(data).unwrap();
    let _ = (Volume::open_overlay(file.path()), Volume::open_data(file.path(), None));
    if let Ok(image) = Image::open(file.path()) {
        let _ = (image.architecture(), image.root.identity(), Metadata::of_image(&image));
        gpurun_fuzz::explore(&*image.tree);
    }
});
