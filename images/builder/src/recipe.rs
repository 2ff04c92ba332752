//! The recipes in `images/`, carried in the binary so that it can build outside the checkout.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

/// A file that is compiled into the program.
#[derive(Clone, Copy, Hash)]
pub(crate) struct EmbeddedFile {
    /// The file's path, relative to `images/`.
    pub(crate) path: &'static str,
    pub(crate) text: &'static str,
}

macro_rules! embed {
    ($path:literal) => {
        EmbeddedFile { path: $path, text: include_str!(concat!("../../", $path)) }
    };
}

const BOOTSTRAP_SCRIPT: EmbeddedFile = embed!("bootstrap.sh");
const INSTALL_SCRIPT: EmbeddedFile = embed!("install-packages.sh");

pub(crate) struct Recipe {
    pub(crate) name: &'static str,
    pub(crate) packages: Packages,
    /// Whether the image holds a copy of the running binary.
    pub(crate) holds_binary: bool,
    dockerfile: EmbeddedFile,
    scripts: &'static [EmbeddedFile],
}

/// A list of Debian packages, the same whichever way the base is obtained.
#[derive(Hash)]
pub(crate) struct Packages {
    /// The name of a base that is bootstrapped with them.
    pub(crate) base_name: &'static str,
    list: EmbeddedFile,
    /// The list of Python libraries and the script that installs them, if the image has any.
    wheels: &'static [EmbeddedFile],
}

const MINIMAL: Packages =
    Packages { base_name: "berth-base:minimal", list: embed!("minimal-packages.txt"), wheels: &[] };

pub(crate) const SANDBOX: Recipe = Recipe {
    name: "berth-sandbox",
    packages: Packages {
        base_name: "berth-base:sandbox",
        list: embed!("sandbox/packages.txt"),
        wheels: &[embed!("sandbox/requirements.txt"), embed!("install-wheels.sh")],
    },
    holds_binary: false,
    dockerfile: embed!("sandbox/Dockerfile"),
    scripts: &[INSTALL_SCRIPT, embed!("sandbox/configure.sh")],
};

pub(crate) const SERVICE: Recipe = Recipe {
    name: "berth-service",
    packages: MINIMAL,
    holds_binary: true,
    dockerfile: embed!("service/Dockerfile"),
    scripts: &[INSTALL_SCRIPT],
};

pub(crate) const AGENT: Recipe =
    Recipe { name: "berth-agent", dockerfile: embed!("agent/Dockerfile"), ..SERVICE };

impl Packages {
    pub(crate) fn names(&self) -> impl Iterator<Item = &'static str> {
        let without_comments = self.list.text.lines().filter_map(|line| line.split('#').next());
        without_comments.flat_map(str::split_whitespace)
    }

    /// Writes the script that bootstraps a base into `folder`, beside the files that it reads. Returns its path.
    pub(crate) fn write_bootstrap(&self, folder: &Path) -> io::Result<PathBuf> {
        for file in self.wheels.iter().chain([&BOOTSTRAP_SCRIPT]) {
            fs::write(folder.join(file.path.rsplit('/').next().unwrap_or(file.path)), file.text)?;
        }
        Ok(folder.join(BOOTSTRAP_SCRIPT.path))
    }

    pub(crate) fn fingerprint(&self) -> String {
        fingerprint((self, BOOTSTRAP_SCRIPT))
    }
}

impl Recipe {
    /// Returns a hash of everything that goes into the image, except for Debian's own package updates.
    pub(crate) fn fingerprint(&self, chosen_base: Option<&str>, binary: Option<&[u8]>) -> String {
        fingerprint((self.packages.fingerprint(), self.dockerfile, self.scripts, chosen_base, binary))
    }

    /// Writes what `docker build` needs into `folder`.
    pub(crate) fn write_context(&self, folder: &Path, labels: &str, binary: Option<&[u8]>) -> io::Result<()> {
        for file in self.scripts.iter().chain(self.packages.wheels).chain([&self.packages.list]) {
            let path = folder.join(file.path);
            fs::create_dir_all(path.parent().unwrap_or(folder))?;
            fs::write(path, file.text)?;
        }
        if let Some(binary) = binary {
            let path = folder.join("berth");
            fs::write(&path, binary)?;
            fs::set_permissions(path, fs::Permissions::from_mode(0o755))?;
        }
        fs::write(folder.join("Dockerfile"), self.labelled_dockerfile(labels))
    }

    /// `docker build --label` marks only the finished image. A label straight after `FROM` marks
    /// every layer, so that those of a failed build can be found.
    fn labelled_dockerfile(&self, labels: &str) -> String {
        self.dockerfile.text.replacen("FROM $BASE", &format!("FROM $BASE\nLABEL {labels}"), 1)
    }
}

/// Another Rust release may hash differently, which costs one needless build.
fn fingerprint(inputs: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    inputs.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_context_holds_every_file_that_its_dockerfile_copies() {
        for recipe in [SANDBOX, SERVICE, AGENT] {
            let folder = tempfile::tempdir().unwrap();
            recipe
                .write_context(folder.path(), "berth.build=id", recipe.holds_binary.then_some(b"binary"))
                .unwrap();

            let dockerfile = fs::read_to_string(folder.path().join("Dockerfile")).unwrap();
            assert!(dockerfile.contains("FROM $BASE\nLABEL berth.build=id\n"), "{}", recipe.name);
            for copy in dockerfile.lines().filter_map(|line| line.strip_prefix("COPY ")) {
                for source in copy.split_whitespace().rev().skip(1) {
                    assert!(folder.path().join(source).is_file(), "{} lacks {source}", recipe.name);
                }
            }
        }
    }

    #[test]
    fn the_fingerprint_follows_the_recipe_the_base_and_the_binary() {
        let first = SERVICE.fingerprint(None, Some(b"one"));
        assert_eq!(first, SERVICE.fingerprint(None, Some(b"one")));
        assert_ne!(first, SERVICE.fingerprint(None, Some(b"two")));
        assert_ne!(first, SERVICE.fingerprint(Some("ubuntu"), Some(b"one")));
        assert_ne!(first, AGENT.fingerprint(None, Some(b"one")));
    }

    #[test]
    fn comments_are_not_packages() {
        let list = EmbeddedFile { path: "", text: "# a list\n\ngit # why\ncurl\n" };
        let packages = Packages { base_name: "", list, wheels: &[] };
        assert_eq!(packages.names().collect::<Vec<_>>(), ["git", "curl"]);
    }
}
