//! What every backend must do, as checks that can be run on any.

use std::fmt::Debug;

use futures_util::future::join_all;

use super::{
    BackendErrorKind as Kind, Bytes, Content, Edit, Entry, EntryKind, Files, Match, Result, Search,
    Truncation,
};
use crate::{Context, path};

/// Tries the file operations in `directory`, an absolute path that does not exist yet, and removes
/// it again. Returns a sentence for each rule that `files` breaks.
pub async fn conformance(files: &dyn Files, directory: &str, context: &Context) -> Vec<String> {
    let mut suite = Suite { files, directory, context, faults: Vec::new() };
    suite.writing().await;
    suite.reading().await;
    suite.searching().await;
    suite.editing().await;
    suite.deleting().await;
    suite.faults
}

const BINARY: &[u8] = b"\x00\xff\x80two\r\n";
const ODD_NAME: &str = "sub/漢 'q' $(x);*.md";
const SAMPLES: [(&str, &[u8]); 7] = [
    ("a.txt", b"one\ntwo\nthree two\n"),
    (".hidden", b"two.\n"),
    ("empty", b""),
    ("sub.txt", b"k=1\r\nm=2\r\n"),
    ("sub/deep/b.txt", b"two"),
    ("sub/raw", BINARY),
    (ODD_NAME, b"odd"),
];

struct Suite<'a> {
    files: &'a dyn Files,
    directory: &'a str,
    context: &'a Context,
    faults: Vec<String>,
}

impl Suite<'_> {
    fn at(&self, name: &str) -> String {
        path::join(self.directory, name)
    }

    fn names<'a>(&self, paths: impl Iterator<Item = &'a String>) -> String {
        let names = paths.map(|found| {
            path::inside(self.directory, found).unwrap_or("NOT ABSOLUTE").trim_start_matches('/')
        });
        names.collect::<Vec<_>>().join("|")
    }

    fn expect<T: Debug + PartialEq<W>, W: Debug>(&mut self, rule: &str, found: Result<T>, wanted: W) {
        if !found.as_ref().is_ok_and(|found| *found == wanted) {
            self.faults.push(format!("{rule}: wanted {wanted:?}, got {found:?}"));
        }
    }

    fn refuses<T: Debug>(&mut self, rule: &str, found: Result<T>, wanted: Kind) {
        if !found.as_ref().is_err_and(|error| error.kind() == wanted) {
            self.faults.push(format!("{rule}: wanted an error of kind {wanted:?}, got {found:?}"));
        }
    }

    async fn write(&self, name: &str, content: &'static [u8]) -> Result<()> {
        self.files.write(&self.at(name), content.into(), self.context).await
    }

    async fn content(&self, name: &str) -> Result<Bytes> {
        self.files.download(&self.at(name), self.context).await
    }

    async fn writing(&mut self) {
        self.expect("write makes parents", self.write("a.txt", b"a longer first version of it").await, ());
        for (name, content) in SAMPLES {
            self.expect("write makes or replaces a file", self.write(name, content).await, ());
            self.expect("download gives the exact bytes", self.content(name).await, content);
        }
        self.refuses("write onto a directory", self.write("sub", b"").await, Kind::Other);
        self.refuses("write below a file", self.write("a.txt/b", b"").await, Kind::NotADirectory);
        self.refuses("an empty path", self.files.write("", Bytes::new(), self.context).await, Kind::Other);
        self.expect("., .. and // are resolved", self.content("./sub//deep/../raw").await, BINARY);
    }

    async fn reading(&mut self) {
        let pages = [
            ("a.txt", 0, 100, ("one\ntwo\nthree two", 1, 3, None)),
            ("a.txt", 1, 1, ("two", 2, 2, Some(2))),
            ("sub.txt", 0, 100, ("k=1\nm=2", 1, 2, None)),
            ("empty", 0, 100, ("", 0, 0, None)),
        ];
        for (name, offset, limit, (text, start, end, next)) in pages {
            let page =
                self.files.read(&self.at(name), offset, limit, self.context).await.map(
                    |content| match content {
                        Content::Text(page) => {
                            Some((page.text, page.start_line, page.end_line, page.next_offset))
                        }
                        _ => None,
                    },
                );
            self.expect("read gives a page of lines", page, Some((text.into(), start, end, next)));
        }
        let files = self.files;
        let context = self.context;
        let binary = files.read(&self.at("sub/raw"), 0, 1, context).await;
        self.expect("read gives a binary file whole", binary, Content::Binary(BINARY.into()));
        self.refuses("read past the end", files.read(&self.at("a.txt"), 3, 1, context).await, Kind::Other);
        self.refuses(
            "read of a missing file",
            files.read(&self.at("none"), 0, 1, context).await,
            Kind::NotFound,
        );
        self.refuses("read of a directory", files.read(&self.at("sub"), 0, 1, context).await, Kind::Other);
        self.refuses("download of a missing file", self.content("none").await, Kind::NotFound);

        let listing = files.ls(self.directory, context).await.map(|listing| listing.entries);
        let names = listing.clone().map(|entries| self.names(entries.iter().map(|entry| &entry.path)));
        self.expect("ls lists one level, sorted", names, ".hidden|a.txt|empty|sub|sub.txt");
        let size = |entry: &Entry| (entry.kind == EntryKind::File).then_some(entry.size);
        let sizes = listing.map(|entries| entries.iter().map(size).collect::<Vec<_>>());
        self.expect("ls gives kinds and sizes", sizes, [Some(5), Some(18), Some(0), None, Some(10)]);
        self.refuses("ls of a missing directory", files.ls(&self.at("none"), context).await, Kind::NotFound);
        self.refuses("ls of a file", files.ls(&self.at("a.txt"), context).await, Kind::NotADirectory);
    }

    async fn searching(&mut self) {
        let globs = [
            ("*.txt", "a.txt|sub.txt|sub/deep/b.txt"),
            ("sub/**/*.{txt,md}", &format!("sub/deep/b.txt|{ODD_NAME}")),
            (".*", ".hidden"),
            ("*hidden", ""),
        ];
        for (pattern, wanted) in globs {
            let found = self.files.glob(pattern, Some(self.directory), self.context).await;
            let names = found.map(|found| self.names(found.items.iter().map(|entry| &entry.path)));
            self.expect(&format!("glob {pattern}"), names, wanted);
        }
        let greps = [
            ("two", "", None, 9, (".hidden|a.txt|a.txt|sub/deep/b.txt", vec![1, 2, 3, 1], None)),
            ("two", "", Some("sub/**/*.txt"), 9, ("sub/deep/b.txt", vec![1], None)),
            ("two", "a.txt", None, 1, ("a.txt", vec![2], Some(Truncation::Limit))),
            ("two", "a.txt", None, 2, ("a.txt|a.txt", vec![2, 3], None)),
            ("t.o", "", None, 9, ("", vec![], None)),
        ];
        for (pattern, below, glob, max_count, (names, lines, cut)) in greps {
            let search = Search {
                path: Some(self.at(below)),
                glob: glob.map(Into::into),
                max_count,
                ..Search::new(pattern)
            };
            let found = self.files.grep(&search, self.context).await.map(|found| {
                let lines = found.items.iter().map(|found: &Match| found.line).collect::<Vec<_>>();
                (self.names(found.items.iter().map(|found| &found.path)), lines, found.truncation)
            });
            self.expect(&format!("grep with {search:?}"), found, (names.into(), lines, cut));
        }
        let missing = Search { path: Some(self.at("none")), ..Search::new("x") };
        self.refuses("grep of a missing path", self.files.grep(&missing, self.context).await, Kind::NotFound);
    }

    async fn edit(&self, name: &str, old: &str, new: &str, replace_all: bool) -> Result<u64> {
        self.files.edit(&self.at(name), &Edit { replace_all, ..Edit::new(old, new) }, self.context).await
    }

    async fn editing(&mut self) {
        self.refuses(
            "edit of text that occurs twice",
            self.edit("a.txt", "two", "2", false).await,
            Kind::Other,
        );
        self.refuses("edit of text that is absent", self.edit("a.txt", "four", "4", true).await, Kind::Other);
        self.refuses("edit of a missing file", self.edit("none", "a", "b", false).await, Kind::NotFound);
        self.expect("edit counts its replacements", self.edit("a.txt", "two", "2", true).await, 2);
        let together =
            join_all([self.edit("a.txt", "one", "1", false), self.edit("a.txt", "three", "3", false)]).await;
        self.expect("edits at once", together.into_iter().collect::<Result<Vec<_>>>(), [1, 1]);
        self.expect("edits at once both apply", self.content("a.txt").await, "1\n2\n3 2\n");
        self.expect("edit across CRLF", self.edit("sub.txt", "1\nm", "3\nn", false).await, 1);
        self.expect("edit keeps CRLF", self.content("sub.txt").await, "k=3\r\nn=2\r\n");
    }

    async fn deleting(&mut self) {
        for name in ["a.txt", "sub"] {
            self.expect("delete", self.files.delete(&self.at(name), self.context).await, ());
            self.refuses(
                "delete again",
                self.files.delete(&self.at(name), self.context).await,
                Kind::NotFound,
            );
        }
        self.refuses("delete removes a whole tree", self.content("sub/deep/b.txt").await, Kind::NotFound);
        self.expect("delete spares a name that starts alike", self.content("sub.txt").await.map(drop), ());
        self.expect("delete of the directory", self.files.delete(self.directory, self.context).await, ());
    }
}
