#![no_main]

use gpurun::Parser;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    // Nothing is ever executed.
    let mut parser = Parser::new(data, 1);
    while let Ok(Some(_)) = parser.next_line() {}
    let _ = (Parser::document(data), Parser::array(data));
});
