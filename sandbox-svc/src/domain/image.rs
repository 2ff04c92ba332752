//! The names of images, the patterns that allow them, and the image that a sandbox stays on.

use std::fmt;

use regex::Regex;
use serde::{Deserialize, Serialize};

const NAME_BYTES: usize = 512;
/// The repository of the tags with which Berth keeps an image from being pruned.
pub(crate) const KEPT_REPOSITORY: &str = "berth-kept";
/// The repository of the tags that mark an image as one that Berth has pulled.
pub(crate) const PULLED_REPOSITORY: &str = "berth-pulled";

/// Checks an image's name. It goes into a URL of the engine's API, so it may hold only what image names do.
pub(crate) fn check_image_name(image: &str) -> Result<(), String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_./:@".contains(c);
    if image.len() <= NAME_BYTES
        && image.starts_with(|c: char| c.is_ascii_alphanumeric())
        && image.chars().all(allowed)
        && !image.contains("..")
    {
        return Ok(());
    }
    Err(format!("{:?} is not an image's name; write it as NAME or NAME:TAG", format!("{image:.600}")))
}

/// Returns the name without the tag `latest`, which is what a name with no tag means.
pub(crate) fn short_image_name(image: &str) -> &str {
    image.strip_suffix(":latest").unwrap_or(image)
}

/// Splits a name into its repository, and its tag or digest with the character before that.
fn split_image_name(image: &str) -> (&str, &str) {
    let path_end = image.find('@').unwrap_or(image.len());
    let last_part = image[..path_end].rfind('/').unwrap_or(0);
    image.split_at(image[last_part..path_end].find(':').map_or(path_end, |colon| last_part + colon))
}

/// An entry of a template's `images`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct ImagePattern(String);

impl ImagePattern {
    pub(crate) fn matches(&self, image: &str) -> bool {
        // These would reach any image of the engine, whatever its name.
        let is_alias = ["sha256", KEPT_REPOSITORY, PULLED_REPOSITORY].contains(&split_image_name(image).0);
        let mut expression = String::from("^");
        // A star before the first slash matches no slash, or `swe-*` would allow the registry `swe-x.example`.
        let mut is_in_path = self.0 == "*";
        for (index, literal) in self.0.split('*').enumerate() {
            if index > 0 {
                expression += if is_in_path { ".*" } else { "[^/]*" };
            }
            expression += &regex::escape(literal);
            is_in_path |= literal.contains('/');
        }
        let spellings = [short_image_name(image).to_owned(), with_tag(image)];
        !is_alias
            && Regex::new(&(expression + "$"))
                .is_ok_and(|pattern| spellings.iter().any(|name| pattern.is_match(name)))
    }
}

impl TryFrom<String> for ImagePattern {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match check_image_name(&text.trim().replace('*', "x")) {
            Ok(()) => Ok(Self(text.trim().into())),
            Err(_) => Err(format!(
                "{text:?} is not a pattern for images; write a name with `*` for any text, as \"registry.example.com/tasks/*\""
            )),
        }
    }
}

impl fmt::Display for ImagePattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// An engine takes a bare name for the start of an image's id too, and would pull every tag of it.
fn with_tag(image: &str) -> String {
    if split_image_name(image).1.is_empty() { format!("{image}:latest") } else { image.into() }
}

/// The image that a sandbox stays on, because its changes to the root file system fit no other.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct KeptImage {
    /// The name that the image had when the sandbox was made.
    pub(crate) name: String,
    /// The runtime's id for the image. It is empty until the sandbox has started.
    pub(crate) id: String,
    /// The name under which a registry has this very image, as `REPOSITORY@DIGEST`, if that is known.
    pub(crate) digest: String,
    /// Whether a caller chose the image, which then keeps its own user and working folder.
    pub(crate) chosen: bool,
    /// Whether all this is only what an imported snapshot says. The image is then looked up by its name,
    /// since an id would reach images that the template does not allow.
    pub(crate) imported: bool,
}

impl KeptImage {
    pub(crate) fn named(name: &str, chosen: bool) -> Self {
        Self { name: short_image_name(name).into(), chosen, ..Self::default() }
    }

    /// Returns the name to look the image up by, as long as its id is not known or not to be trusted.
    pub(crate) fn reference(&self) -> String {
        if self.chosen { with_tag(&self.name) } else { self.name.clone() }
    }

    pub(crate) fn trusted_id(&self) -> Option<&str> {
        Some(self.id.as_str()).filter(|id| !id.is_empty() && !self.imported)
    }

    pub(crate) fn trusted_digest(&self) -> Option<&str> {
        Some(self.digest.as_str()).filter(|digest| !digest.is_empty() && !self.imported)
    }

    /// Returns this image as the runtime has identified it. Of `digests`, only one in its repository is kept.
    pub(crate) fn identified(&self, id: String, digests: impl IntoIterator<Item = String>) -> Self {
        let repository = split_image_name(&self.name).0;
        let is_own = |digest: &String| {
            let (other, _) = split_image_name(digest);
            digest.contains('@') && (other.ends_with(repository) || repository.ends_with(other))
        };
        let known = self.trusted_digest().map(Into::into);
        Self {
            id,
            digest: digests.into_iter().find(is_own).or(known).unwrap_or_default(),
            imported: false,
            ..self.clone()
        }
    }

    /// Whether `found` is this image. Any image is, as long as this one has not been identified.
    pub(crate) fn is_same_as(&self, found: &Self) -> bool {
        let hashes = |image: &Self| {
            [&image.id, &image.digest].map(|text| text.rsplit(':').next().unwrap_or_default().to_owned())
        };
        self.id.is_empty() || hashes(self).iter().any(|hash| !hash.is_empty() && hashes(found).contains(hash))
    }

    /// Checks an image that was described by someone other than the service.
    pub(crate) fn check(&self) -> Result<(), String> {
        let given = [&self.id, &self.digest].into_iter().filter(|text| !text.is_empty());
        given.chain([&self.name]).try_for_each(|text| check_image_name(text))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_allows_no_other_registry_and_no_id() {
        let cases = [
            ("swe-*", "swe-7", true),
            ("swe-*", "swe-7:v2", true),
            ("swe-*", "swe-x.example/swe-7", false),
            ("swe-*", "my-swe-7", false),
            ("r.example/tasks/*", "r.example/tasks/a/b:1", true),
            ("r.example/tasks/*", "rxexample/tasks/a", false),
            ("r.example*", "r.example.net/a", false),
            ("python", "python:latest", true),
            ("python", "python:3", false),
            ("python:*", "python", true),
            ("*", "localhost:5000/a/b", true),
            ("*", "sha256:0123", false),
            ("b*", "berth-kept:a-0123", false),
        ];
        for (pattern, image, expected) in cases {
            let pattern = ImagePattern::try_from(pattern.to_owned()).unwrap();
            assert_eq!(pattern.matches(image), expected, "{pattern} {image}");
        }
    }

    #[test]
    fn an_image_is_known_by_its_id_or_by_its_digest() {
        let asked = KeptImage::named("localhost:5000/task", true);
        assert_eq!(asked.reference(), "localhost:5000/task:latest");
        let digests = ["other@sha256:cc", "localhost:5000/task@sha256:bb"].map(String::from);
        let on_docker = asked.identified("sha256:aa".into(), digests.clone());
        assert_eq!(on_docker.digest, digests[1]);
        assert!(
            asked.is_same_as(&on_docker) && on_docker.is_same_as(&asked.identified(digests[1].clone(), None))
        );
        assert!(!on_docker.is_same_as(&asked.identified("sha256:dd".into(), None)));
    }
}
