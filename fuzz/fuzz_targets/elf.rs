#![no_main]

use gpurun::{Contents, Elf};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    if let Ok(Some(elf)) = Elf::open(Contents::of_bytes(data)) {
        let _ = (elf.linking(), elf.needed_versions());
        let _ = (elf.sections(), elf.notes(".note.gnu.build-id"));
    }
});
