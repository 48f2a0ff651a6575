use std::process::ExitCode;

fn main() -> ExitCode {
    gpurun::cli::run().into()
}
