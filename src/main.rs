use std::process::ExitCode;

fn main() -> ExitCode {
    gpurun::run().into()
}
