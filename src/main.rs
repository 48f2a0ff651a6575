use std::process::ExitCode;

fn main() -> ExitCode {
    gpurun::cli::run().unwrap_or_else(|error| gpurun::message::report(&error)).into()
}
