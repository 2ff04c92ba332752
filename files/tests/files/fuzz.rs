//! Mutated tars.

use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use berth_files::tree::{Part, unpack, unpack_snapshot};
use berth_fuzz::Rng;
use tar::EntryType::{self, *};
use tar::Header;

use crate::support::*;

const KINDS: &[EntryType] = &[
    Regular,
    Regular,
    Regular,
    Directory,
    Directory,
    Symlink,
    Symlink,
    Link,
    Fifo,
    GNULongName,
    GNULongLink,
    XHeader,
    XGlobalHeader,
];
/// `out` is a link in the destination to the folder that holds `victim`.
const NAMES: &[&str] = &[
    "w/a",
    "w/b",
    "w/d",
    "w/d/a",
    "w/a/b",
    "./w/d/",
    "w",
    "a",
    "d",
    ".",
    "w/a/victim",
    "w/out",
    "out/victim",
    "w/out/new",
];
const TARGETS: &[&str] =
    &["w/a", "w/d", "a", "d", ".", "..", "../victim", "w/out/victim", "out/victim", "out"];
const WORDS: &[&str] = &["/", "../", "./", "\0", "d/", "7", "\n", "-", "漢"];

fn member(rng: &mut Rng) -> Vec<u8> {
    let mut vary = |samples| {
        let sample: &&str = rng.pick(samples);
        if rng.one_in(8) { rng.mutate(sample.as_bytes(), WORDS) } else { (*sample).into() }
    };
    let name = vary(NAMES);
    let target = vary(TARGETS);
    let other = vary(NAMES);
    let kind = *rng.pick(KINDS);
    let mut content = match kind {
        Regular => vec![rng.below(2) as u8; *rng.pick(&[0, 1, 512, 1500])],
        GNULongName | GNULongLink => other,
        XHeader | XGlobalHeader => {
            let (key, value) = match rng.below(4) {
                0 => ("path", other),
                1 => ("linkpath", target.clone()),
                2 => ("size", rng.pick(&["0", "512", "18446744073709551615"]).as_bytes().into()),
                _ => ("mtime", rng.pick(&["1.5", "-1", "9223372036854775807"]).as_bytes().into()),
            };
            [format!("{:05} {key}=", key.len() + value.len() + 8).as_bytes(), &value, b"\n"].concat()
        }
        _ => Vec::new(),
    };
    let mut header = rng.pick(&[Header::new_gnu(), Header::new_ustar(), Header::new_old()]).clone();
    let old = header.as_old_mut();
    for (field, text) in [(&mut old.name, name), (&mut old.linkname, target)] {
        field.iter_mut().zip(text).for_each(|(byte, new)| *byte = new);
    }
    header.set_entry_type(kind);
    header.set_mode(*rng.pick(&[0o644, 0o755, 0o6777, 0]));
    header.set_size(content.len() as u64);
    if rng.one_in(6) {
        // Before the checksum, which would otherwise hide every other fault.
        let mutated = rng.mutate(header.as_bytes(), WORDS);
        header.as_mut_bytes().iter_mut().zip(mutated).for_each(|(byte, new)| *byte = new);
    }
    header.set_cksum();
    content.resize(content.len().next_multiple_of(512), 0);
    [header.as_bytes(), &content[..]].concat()
}

/// The mode, the count of links and the content of all below `root`, which is left fit to be removed.
fn listing(root: &Path) -> BTreeMap<PathBuf, (u32, u64, Vec<u8>)> {
    let mut found = BTreeMap::new();
    let mut ahead = vec![root.to_owned()];
    while let Some(path) = ahead.pop() {
        // A path can be too long to look up from outside the destination.
        let Ok(about) = path.symlink_metadata() else { continue };
        let mut content = Vec::new();
        if about.is_symlink() {
            content = fs::read_link(&path).unwrap().into_os_string().into_encoded_bytes();
        } else if about.is_dir() {
            chmod(&path, about.mode() | 0o700);
            ahead.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
        } else {
            assert!(about.is_file(), "{path:?}");
            content = fs::read(&path).unwrap_or_default();
        }
        found.insert(path.strip_prefix(root).unwrap().into(), (about.mode(), about.nlink(), content));
    }
    found
}

struct Pieces<'a>(std::collections::VecDeque<&'a [u8]>);

impl Read for Pieces<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.retain(|piece| !piece.is_empty());
        self.0.front_mut().map_or(Ok(0), |piece| piece.read(buffer))
    }
}

fn case(rng: &mut Rng) -> bool {
    let mut members: Vec<_> = (0..1 + rng.below(6)).map(|_| member(rng)).collect();
    rng.rearrange(&mut members);
    let mut tar = [members.concat(), vec![0; 1024]].concat();
    if rng.one_in(5) {
        tar = rng.mutate(&tar, WORDS);
    }
    let is_snapshot = rng.one_in(2);
    let [whole, cut] = [vec![&tar[..]], rng.pieces(&tar)].map(|pieces| {
        let scratch = Scratch::new();
        let victim = scratch.file("around/victim", "safe");
        let dir = scratch.dir("around/destination");
        scratch.link(dir.join("out"), "..");
        let outside = || {
            let mut all = listing(scratch.root());
            all.retain(|path, _| !path.starts_with("around/destination"));
            (all, victim.metadata().unwrap().modified().unwrap())
        };
        let before = outside();
        let input = Pieces(pieces.into());
        let result = match is_snapshot {
            true => unpack_snapshot(input, &["a"], &[Part { name: "w", dir: &dir }], None),
            false => unpack(input, &dir),
        };
        let inside = listing(&dir);
        assert_eq!(outside(), before);
        for (path, (mode, _, content)) in &inside {
            assert!(content.len() <= tar.len() && (is_snapshot || mode & 0o6000 == 0), "{path:?}");
        }
        let result = result.inspect_err(|error| assert!(error.to_string().len() < 2000, "{error}"));
        (result.map_err(|error| error.kind()), inside)
    });
    assert_eq!(whole, cut);
    whole.0.is_ok()
}

#[test]
fn fuzz_tars() {
    // Without root's rights, so that a fault which it finds can harm nothing else.
    as_user(|| berth_fuzz::run(100, case));
}
