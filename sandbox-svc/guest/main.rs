//! The guest's executable.

fn main() -> std::process::ExitCode {
    berth_guest::main()
}
