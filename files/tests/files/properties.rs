//! Seeded comparisons with simple models.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use berth_files::{
    Content, ErrorKind, Found, Glob, Grep, Match, Truncation, disk, edit_bytes, read_bytes, tree,
};
use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::support::*;
use crate::tree::{packed, snapshot};

fn config() -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(0xBE27),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

/// Up to `most` of `pieces` in a row. Few pieces make coincidences common.
fn string(pieces: &'static [&'static str], least: usize, most: usize) -> impl Strategy<Value = String> {
    vec(select(pieces), least..=most).prop_map(|pieces| pieces.concat())
}

const TEXT: &[&str] = &["a", "b", "漢", ".", "\n", "\r\n", "\r"];

/// Relative paths with contents. No file has a directory's name.
fn files() -> impl Strategy<Value = BTreeMap<String, String>> {
    let directories = string(&["d/", "d-/", ".d/", "ad/", ".git/"], 0, 3);
    let name = select(&["a", "ab", ".a", "d.a", "b漢"][..]);
    let content = (string(TEXT, 0, 12), select(&["", "", "", "\0"][..])).prop_map(|(text, end)| text + end);
    btree_map((directories, name).prop_map(|(directories, name)| directories + name), content, 0..12)
}

fn on_disk(files: &BTreeMap<String, String>) -> Scratch {
    let scratch = Scratch::new();
    for (path, content) in files {
        scratch.file(path, content);
    }
    scratch
}

fn pattern() -> impl Strategy<Value = String> {
    let segment = prop_oneof![
        Just("**".to_owned()),
        select(&["*", ".*", "d", "d*", ".d"][..]).prop_map(String::from),
        string(&["a", "b", "d", "?", "*", ".?"], 1, 3),
    ];
    vec(segment, 1..4).prop_map(|segments| segments.join("/"))
}

fn model_wildcards(pattern: &[char], name: &[char]) -> bool {
    match (pattern, name) {
        (['*', rest @ ..], _) => (0..=name.len()).any(|skip| model_wildcards(rest, &name[skip..])),
        ([first, rest @ ..], [next, others @ ..]) => {
            (*first == '?' || first == next) && model_wildcards(rest, others)
        }
        _ => pattern.is_empty() && name.is_empty(),
    }
}

fn model_name(pattern: &str, name: &str) -> bool {
    let characters = |text: &str| text.chars().collect::<Vec<_>>();
    (pattern.starts_with('.') || !name.starts_with('.'))
        && model_wildcards(&characters(pattern), &characters(name))
}

fn model_segments(pattern: &[&str], path: &[&str]) -> bool {
    match (pattern, path) {
        (_, []) | ([], _) => pattern.is_empty() && path.is_empty(),
        (["**"], _) => path.iter().all(|name| !name.starts_with('.')),
        (["**", rest @ ..], [name, below @ ..]) => {
            model_segments(rest, path) || (!name.starts_with('.') && model_segments(pattern, below))
        }
        ([first, rest @ ..], [name, below @ ..]) => model_name(first, name) && model_segments(rest, below),
    }
}

fn model_glob(pattern: &str, path: &str) -> bool {
    let (pattern, path): (Vec<_>, Vec<_>) = (pattern.split('/').collect(), path.split('/').collect());
    match pattern[..] {
        [name] => model_name(name, path[path.len() - 1]),
        _ => model_segments(&pattern, &path),
    }
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn pages_reassemble_the_file(
        unit in string(TEXT, 1, 30),
        copies in select(&[1, 1, 1, 400, 3000][..]),
        limit in 1..5_usize,
    ) {
        let content = unit.repeat(copies);
        let limit = (limit * copies) as u64;
        let normal = content.replace("\r\n", "\n").replace('\r', "\n");
        let lines: Vec<_> = normal.split_terminator('\n').collect();
        let scratch = Scratch::new();
        let path = scratch.file("f", &content);
        let mut pages = Vec::new();
        let mut next = Some(0);
        while let Some(offset) = next {
            let page = page(read_bytes("/f", content.as_bytes(), offset, limit));
            prop_assert_eq!(&page, &self::page(disk::read(&path, offset, limit)));
            prop_assert_eq!(page.start_line, offset + 1);
            prop_assert_eq!(page.end_line, (offset + limit).min(lines.len() as u64));
            prop_assert_eq!(page.total_lines, Some(lines.len() as u64));
            next = page.next_offset;
            pages.push(page.text);
        }
        prop_assert_eq!(pages.join("\n"), lines.join("\n"));
    }

    #[test]
    fn any_bytes_read_the_same_from_disk(bytes in vec(any::<u8>(), 0..6), offset in 0..3_u64, limit in 0..3_u64) {
        let scratch = Scratch::new();
        let path = scratch.file("f", &bytes);
        prop_assert_eq!(disk::read(&path, offset, limit), read_bytes(path.to_str().unwrap(), &bytes, offset, limit));
    }

    /// A CRLF file must come out as the LF file would, with CRLF again.
    #[test]
    fn edit_is_string_replacement_in_either_line_end(
        content in string(&["a", "漢", "\n"], 0, 12),
        old in string(&["a", "漢", "\n"], 1, 3),
        new in string(&["a", "x", "\n"], 0, 3),
        end in select(&["\n", "\r\n"][..]),
        replace_all: bool,
    ) {
        let content = format!("first\n{content}");
        let expected = match content.matches(&old).count() as u64 {
            0 => Err(ErrorKind::NoMatch),
            2.. if !replace_all => Err(ErrorKind::ManyMatches),
            count => Ok((content.replace(&old, &new).replace('\n', end).into_bytes(), count)),
        };
        let content = content.replace('\n', end);
        let edited = edit_bytes("/f", content.as_bytes(), &old, &new, replace_all);
        prop_assert_eq!(&edited.map_err(|error| error.kind()), &expected);

        let scratch = Scratch::new();
        let path = scratch.file("f", &content);
        let edited = disk::edit(&path, &old, &new, replace_all).map(|count| (text(&path).into_bytes(), count));
        prop_assert_eq!(edited.map_err(|error| error.kind()), expected);
    }

    #[test]
    fn glob_agrees_with_a_backtracking_matcher(files in files(), first in pattern(), second in pattern()) {
        let pattern = format!("{{{first},{second}}}");
        let expected: Vec<_> = files.keys().filter(|path| model_glob(&first, path) || model_glob(&second, path)).collect();
        let glob = Glob::new(&pattern).unwrap();
        prop_assert_eq!(&files.keys().filter(|path| glob.matches(path)).collect::<Vec<_>>(), &expected);

        let scratch = on_disk(&files);
        let found = disk::glob(scratch.root(), &pattern).unwrap();
        prop_assert_eq!(found.items.iter().map(|entry| scratch.relative(&entry.path)).collect::<Vec<_>>(), expected);
    }

    #[test]
    fn grep_agrees_with_a_naive_search_in_any_order(
        (files, order) in files().prop_flat_map(|files| {
            let paths: Vec<_> = files.keys().cloned().collect();
            (Just(files), Just(paths).prop_shuffle())
        }),
        needle in string(&["a", "漢", ".", "\r"], 0, 2),
        filter in proptest::option::weighted(0.3, pattern()),
        max_count in proptest::option::of(0..6_u64),
    ) {
        let scratch = on_disk(&files);
        let absolute = |path: &str| scratch.path(path).to_str().unwrap().to_owned();
        let mut matches = Vec::new();
        for (path, content) in &files {
            let is_filtered = filter.as_ref().is_some_and(|filter| !model_glob(filter, path));
            let is_text = matches!(read_bytes(path, content.as_bytes(), 0, 0), Ok(Content::Text(_)));
            if !is_filtered && !path.contains(".git/") && is_text {
                let content = content.replace("\r\n", "\n").replace('\r', "\n");
                let lines = content.lines().zip(1..).filter(|(line, _)| line.contains(&needle));
                matches.extend(lines.map(|(line, number)| Match::new(absolute(path), number, line)));
            }
        }
        let cap = max_count.map_or(usize::MAX, |count| count as usize);
        let truncation = (matches.len() > cap).then_some(Truncation::Limit);
        matches.truncate(cap);
        let expected = (matches, truncation);
        let outcome = |found: Found<Match>| (found.items, found.truncation);

        let mut grep = Grep::new(&needle, filter.as_deref(), max_count).unwrap();
        for path in &order {
            grep.search(&absolute(path), path, files[path].as_bytes());
        }
        prop_assert_eq!(&outcome(grep.finish()), &expected);
        prop_assert_eq!(disk::grep(scratch.root(), &needle, filter.as_deref(), max_count).map(outcome), Ok(expected));
    }

    #[test]
    fn unpack_undoes_pack(
        files in files(),
        odd_name in vec(b'0'..=255, 90..120),
        size in 0..1100_usize,
        mode in 0..0o200_u32,
        target in string(&["/", "..", "name-of-some-length"], 1, 12),
    ) {
        let source = on_disk(&files);
        let copy = Scratch::new();
        chmod(&source.file(OsStr::from_bytes(&odd_name), vec![1; size]), 0o400 | mode);
        source.link("link", target);
        let totals = tree::unpack(&packed(source.root())[..], copy.root()).unwrap();
        let expected = snapshot(source.root());
        prop_assert_eq!(totals.entries, expected.len() as u64);
        prop_assert_eq!(snapshot(copy.root()), expected);
    }
}
