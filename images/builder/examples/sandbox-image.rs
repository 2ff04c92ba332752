//! Builds the default sandbox image unless it is up to date, as `berth image build --if-missing` does.
//!
//! This program compiles much sooner than `berth`, so a script can build the image while `berth` compiles.

use std::process::ExitCode;

use berth_images::{Image, Interrupted, Options};

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let options = Options { if_missing: true, ..Options::default() };
    let Err(error) = berth_images::build(&[Image::Sandbox], options).await else {
        return ExitCode::SUCCESS;
    };
    match error.downcast::<Interrupted>() {
        Ok(interrupted) => interrupted.exit_code(),
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
