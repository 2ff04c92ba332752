//! Builds the guest as a static executable, so that the service carries it however it is installed.

use std::{
    env,
    error::Error,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use sha2::{Digest, Sha256};

fn main() -> Result<(), Box<dyn Error>> {
    for source in ["guest", "system", "../files", "../proto", "../Cargo.lock", "../Cargo.toml"] {
        println!("cargo::rerun-if-changed={source}");
    }
    println!("cargo::rerun-if-env-changed=BERTH_GUEST_PROFILE");
    let target = env::var("TARGET")?;
    if !target.contains("-linux-") {
        return Err(
            format!("Berth builds for Linux, not {target}; build it in a Linux container or VM").into()
        );
    }
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let guest = fs::read(build_guest(&target, &out)?)?;
    fs::write(out.join("berth-guest"), &guest)?;
    println!("cargo::rustc-env=BERTH_GUEST_HASH={:.16}", hex::encode(Sha256::digest(&guest)));
    Ok(())
}

fn build_guest(target: &str, out: &Path) -> Result<PathBuf, Box<dyn Error>> {
    // OUT_DIR is TARGET/PROFILE/build/PACKAGE/out. A folder beside the profiles serves them all.
    let usual_layout = out.ancestors().nth(2).is_some_and(|folder| folder.ends_with("build"));
    let target_dir = out.ancestors().nth(if usual_layout { 4 } else { 0 }).unwrap_or(out).join("guest-build");
    // scripts/demo names its own cheap profile, and starts this same build early.
    let usual_profile = if env::var("PROFILE")? == "release" { "guest" } else { "guest-dev" };
    let profile = env::var("BERTH_GUEST_PROFILE").unwrap_or(usual_profile.into());
    let status = Command::new(env::var("CARGO")?)
        .args(["build", "--package", "berth-guest", "--example", "berth-guest", "--profile", &profile])
        // Naming the target keeps the static flag away from build scripts and macros.
        .args(["--target", target, "--target-dir"])
        .arg(&target_dir)
        .env("CARGO_BUILD_BUILD_DIR", &target_dir)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !status.success() {
        return Err(
            "the guest did not build; it needs a static libc (Debian: libc6-dev, Fedora: glibc-static)"
                .into(),
        );
    }
    Ok(target_dir.join(target).join(profile).join("examples/berth-guest"))
}
