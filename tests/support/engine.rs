//! The Docker engine, seen through its own command and not through Berth.

use std::{
    io::Write,
    process::{Command, Stdio},
    sync::OnceLock,
};

use serde_json::Value;

pub(crate) const BUSYBOX: &str = "berth-test-busybox";
const ADVICE: &str = "These tests need Docker and the test images; run them with scripts/test";

pub(crate) fn docker(args: &[&str]) -> String {
    let output =
        Command::new("docker").args(args).output().unwrap_or_else(|error| panic!("{ADVICE}: {error}"));
    assert!(
        output.status.success(),
        "docker {args:?}: {}\n{ADVICE}",
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8(output.stdout).unwrap()
}

/// The path of the socket that the `docker` command uses.
pub(crate) fn socket() -> String {
    let host = docker(&["context", "inspect", "--format", "{{.Endpoints.docker.Host}}"]);
    host.trim().strip_prefix("unix://").expect("the tests need an engine with a Unix socket").into()
}

pub(crate) fn inspect(name: &str) -> Value {
    serde_json::from_str::<Value>(&docker(&["inspect", name])).unwrap()[0].take()
}

pub(crate) fn container_of(sandbox: &berth_client::Sandbox) -> String {
    format!("berth-{}", sandbox.id())
}

pub(crate) fn volumes_of(unit: &str) -> Vec<String> {
    let filter = format!("label=berth.unit={unit}");
    docker(&["volume", "ls", "--quiet", "--filter", &filter]).lines().map(String::from).collect()
}

/// Removes a stopped unit's container and its volumes, as `docker system prune --volumes` would.
pub(crate) fn prune(unit: &str) {
    docker(&["rm", "--force", &format!("berth-{unit}")]);
    for volume in volumes_of(unit) {
        docker(&["volume", "rm", &volume]);
    }
}

/// How many loop devices are attached to the unit's disk.
pub(crate) fn loop_devices(unit: &str) -> usize {
    let devices = std::fs::read_dir("/sys/block").unwrap().flatten();
    devices
        .filter(|device| {
            std::fs::read_to_string(device.path().join("loop/backing_file"))
                .is_ok_and(|file| file.contains(unit))
        })
        .count()
}

/// A BusyBox image of the test's own, which it can rebuild. Dropping it removes every build.
pub(crate) struct OwnImage {
    pub(crate) name: String,
    builds: Vec<String>,
}

impl OwnImage {
    pub(crate) fn new(changes: &[&str]) -> Self {
        let mut image =
            Self { name: format!("berth-test-{}", uuid::Uuid::new_v4().simple()), builds: Vec::new() };
        image.rebuild(changes);
        image
    }

    /// Builds one from another image, with the rest of a Dockerfile.
    pub(crate) fn from(base: &str, steps: &str) -> Self {
        ensure_images();
        let name = format!("berth-test-{}", uuid::Uuid::new_v4().simple());
        let context = tempfile::tempdir().unwrap();
        // The label keeps two tests from sharing a layer, which the first to end would remove.
        std::fs::write(context.path().join("Dockerfile"), format!("FROM {base}\nLABEL own={name}\n{steps}"))
            .unwrap();
        docker(&[
            "build",
            "--quiet",
            "--force-rm",
            "--network=none",
            "--tag",
            &name,
            context.path().to_str().unwrap(),
        ]);
        Self { builds: vec![docker(&["images", "--quiet", &name]).trim().into()], name }
    }

    /// Loads what `docker save` wrote.
    pub(crate) fn load(archive: &std::path::Path, name: &str) -> Self {
        docker(&["load", "--input", archive.to_str().unwrap()]);
        Self { builds: vec![docker(&["images", "--quiet", name]).trim().into()], name: name.into() }
    }

    pub(crate) fn rebuild(&mut self, changes: &[&str]) {
        import_busybox(&self.name, changes);
        self.builds.push(docker(&["images", "--quiet", &self.name]).trim().into());
    }
}

impl Drop for OwnImage {
    fn drop(&mut self) {
        let _ = Command::new("docker").args(["rmi", "--force"]).args(&self.builds).output();
    }
}

/// Everything with one label.
pub(crate) struct Labelled(pub(crate) String);

impl Labelled {
    pub(crate) fn instance(name: &str) -> Self {
        Self(format!("label=berth.instance={name}"))
    }

    pub(crate) fn containers(&self) -> Vec<String> {
        docker(&["ps", "--all", "--quiet", "--filter", &self.0]).lines().map(String::from).collect()
    }

    pub(crate) fn volumes(&self) -> Vec<String> {
        docker(&["volume", "ls", "--quiet", "--filter", &self.0]).lines().map(String::from).collect()
    }

    /// Paused ones too.
    pub(crate) fn running(&self) -> Vec<String> {
        docker(&["ps", "--format", "{{.Names}}", "--filter", &self.0]).lines().map(String::from).collect()
    }

    /// Leaves out the instance's lock, and the guest's volume, which a running service keeps for the next sandbox.
    pub(crate) fn sandbox_volumes(&self) -> Vec<String> {
        let is_shared = |name: &str| {
            ["berth-guest-", "berth-lock-", "berth-image-"].iter().any(|start| name.starts_with(start))
        };
        self.volumes().into_iter().filter(|name| !is_shared(name)).collect()
    }
}

impl Drop for Labelled {
    /// Never panics, since it also runs after a failure.
    fn drop(&mut self) {
        let remove_listed = |list: [&str; 2], remove: &[&str]| {
            let listed = Command::new("docker").args(list).args(["--quiet", "--filter", &self.0]).output();
            let names =
                listed.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default();
            if !names.is_empty() {
                let _ = Command::new("docker").args(remove).args(names.lines()).output();
            }
            names.is_empty()
        };
        // gVisor cannot kill a paused container.
        remove_listed(["ps", "--filter=status=paused"], &["unpause"]);
        // The engine finishes making a container even if the service that asked for it has been killed.
        for _ in 0..5 {
            let had_no_container = remove_listed(["ps", "--all"], &["rm", "--force", "--volumes"]);
            let had_no_volume = remove_listed(["volume", "ls"], &["volume", "rm"]);
            if had_no_container && had_no_volume {
                break;
            }
        }
        if let Some(instance) = self.0.strip_prefix("label=berth.instance=") {
            let _ = std::fs::remove_dir_all(super::disks::POOLS.join(instance));
            let tags = format!("--filter=reference=berth-*:{instance}-*");
            let listed =
                Command::new("docker").args(["images", "--format={{.Repository}}:{{.Tag}}", &tags]).output();
            let listed =
                listed.map(|output| String::from_utf8_lossy(&output.stdout).into_owned()).unwrap_or_default();
            for tag in listed.lines().filter(|tag| tag.contains(instance)) {
                let _ = Command::new("docker").args(["rmi", tag]).output();
            }
        }
    }
}

/// Builds the default image and a BusyBox one, unless they are there.
pub(crate) fn ensure_images() {
    static DONE: OnceLock<()> = OnceLock::new();
    DONE.get_or_init(|| {
        docker(&["version"]);
        if !super::host::is_emulated() {
            build_image("sandbox", "berth-sandbox");
        }
        if docker(&["images", "--quiet", BUSYBOX]).is_empty() {
            // Settings that Berth must override.
            let changes = [
                "ENV FLAVOUR=mint LAYER=image",
                "ENTRYPOINT [\"/bin/false\"]",
                "USER 4321",
                "WORKDIR /bin",
                "VOLUME /data",
            ];
            import_busybox(BUSYBOX, &changes);
        }
    });
}

pub(crate) fn build_image(kind: &str, tag: &str) {
    let built = Command::new(super::cli::BERTH)
        .args(["image", "build", kind, "--if-missing", "--tag", tag])
        .output()
        .unwrap();
    assert!(built.status.success(), "{}\n{ADVICE}", String::from_utf8_lossy(&built.stderr));
}

/// It has no libc, no /etc/passwd and no /tmp. Anyone may write its /open.
fn import_busybox(name: &str, changes: &[&str]) {
    let applets = Command::new("/bin/busybox")
        .arg("--list")
        .output()
        .unwrap_or_else(|error| panic!("no busybox-static: {error}. {ADVICE}"));
    let mut archive = tar::Builder::new(Vec::new());
    archive.append_path_with_name("/bin/busybox", "bin/busybox").unwrap();
    for applet in String::from_utf8(applets.stdout).unwrap().lines().filter(|&applet| applet != "busybox") {
        let mut link = tar::Header::new_gnu();
        link.set_entry_type(tar::EntryType::Symlink);
        link.set_size(0);
        archive.append_link(&mut link, format!("bin/{applet}"), "busybox").unwrap();
    }
    archive
        .append_path_with_name(concat!(env!("CARGO_MANIFEST_DIR"), "/LICENSE"), "workspace/from-the-image")
        .unwrap();
    let mut open = tar::Header::new_gnu();
    open.set_entry_type(tar::EntryType::Directory);
    open.set_mode(0o777);
    open.set_size(0);
    archive.append_data(&mut open, "open", std::io::empty()).unwrap();
    archive.append_path_with_name(concat!(env!("CARGO_MANIFEST_DIR"), "/LICENSE"), "open/kept").unwrap();
    let mut import = Command::new("docker");
    import.arg("import").args(changes.iter().flat_map(|change| ["--change", change])).args(["-", name]);
    let mut child = import.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    child.stdin.take().unwrap().write_all(&archive.into_inner().unwrap()).unwrap();
    assert!(child.wait().unwrap().success(), "{ADVICE}");
}
