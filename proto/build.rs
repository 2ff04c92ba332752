//! Compiles the `.proto` files with protox, so that the build needs no system protoc.

use std::{env, error::Error, fs, path::PathBuf};

const PUBLIC: [&str; 8] = [
    "berth/v1/admin.proto",
    "berth/v1/errors.proto",
    "berth/v1/files.proto",
    "berth/v1/monitor.proto",
    "berth/v1/network.proto",
    "berth/v1/processes.proto",
    "berth/v1/sandboxes.proto",
    "berth/v1/snapshots.proto",
];
const AGENTS: [&str; 2] = ["berth/v1/agents.proto", "berth/v1/errors.proto"];
const PRIVATE: [&str; 1] = ["berth/guest/v1/guest.proto"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=berth");
    let compile = |files: &[&str]| {
        let mut compiler = protox::Compiler::new(["."])?;
        compiler.include_source_info(true).include_imports(true).open_files(files)?;
        Ok::<_, protox::Error>(compiler)
    };
    // Each service's reflection shows its own public API alone.
    for (name, files) in [("berth.v1.bin", &PUBLIC[..]), ("agents.bin", &AGENTS)] {
        fs::write(
            PathBuf::from(env::var("OUT_DIR")?).join(name),
            compile(files)?.encode_file_descriptor_set(),
        )?;
    }

    let compiler = compile(&[&PUBLIC[..], &AGENTS, &PRIVATE].concat())?;
    tonic_prost_build::configure()
        .build_transport(false)
        .bytes(".berth.v1")
        .bytes(".berth.guest.v1.Chunk")
        .bytes(".berth.guest.v1.FillRequest")
        .boxed(".berth.guest.v1.Spawn.plain")
        .boxed(".berth.v1.CellOutput.kind.result")
        .boxed(".berth.guest.v1.KernelReport.report.result")
        .btree_map(".")
        .compile_fds(compiler.file_descriptor_set())?;
    Ok(())
}
