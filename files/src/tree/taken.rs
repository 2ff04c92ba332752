//! Keeps a tar consistent when a name is a file at one moment of the walk and a directory at another.

/// The walk reaches a file `a` before a directory `a/`, and between them only names that begin with
/// `a`. So it is enough to remember the files whose names begin the latest one.
#[derive(Default)]
pub(super) struct TakenNames {
    latest: Vec<u8>,
    /// The lengths of those names.
    lengths: Vec<usize>,
}

impl TakenNames {
    /// Returns whether `name`, or a directory above it, is in the tar already as a file or a link.
    pub(super) fn is_taken(&mut self, name: &[u8]) -> bool {
        self.lengths.retain(|&length| name.starts_with(&self.latest[..length]));
        self.lengths.iter().any(|&length| matches!(name.get(length), None | Some(b'/')))
    }

    /// Notes a file or a link. It must be the name that was last asked about.
    pub(super) fn take(&mut self, name: &[u8]) {
        name.clone_into(&mut self.latest);
        self.lengths.push(name.len());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_excludes_a_directory_of_its_name_and_nothing_else() {
        let mut names = TakenNames::default();
        for file in ["a", "a-b/c", "a.txt"] {
            assert!(!names.is_taken(file.as_bytes()));
            names.take(file.as_bytes());
        }
        assert!(names.is_taken(b"a") && names.is_taken(b"a/inside"));
        assert!(!names.is_taken(b"ab"));
    }
}
