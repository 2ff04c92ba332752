//! The conformance suite on every backend without a sandbox, and what is particular to each.

use std::{fs, os::unix::fs::symlink};

use agent_core::{Context, Database, InMemory, Store, backend::*};

use crate::{postgres::Postgres, server::assert_has};

fn in_store(store: impl Store + 'static) -> StoreFiles {
    StoreFiles::new(store, |context| context.get::<Vec<String>>().cloned())
}

fn of_user(parts: &[&str]) -> Context {
    Context::new().with(parts.iter().map(|part| part.to_string()).collect::<Vec<_>>())
}

#[tokio::test]
async fn every_backend_conforms() {
    let folder = tempfile::tempdir().unwrap();
    let (disk, sqlite) =
        (DiskFiles::new(folder.path()).unwrap(), Database::open(folder.path().join("db")).await.unwrap());
    let postgres = Postgres::new().await;
    let backends: [(&str, Box<dyn Files>); 8] = [
        ("state", Box::new(StateFiles)),
        ("disk", Box::new(disk.clone())),
        ("memory store", Box::new(in_store(InMemory::new()))),
        ("SQLite store", Box::new(in_store(sqlite))),
        ("Postgres store", Box::new(in_store(Database::connect(&postgres.url).await.unwrap()))),
        (
            "default of a composite",
            Box::new(Composite::new(disk.clone()).route("/a/b2", StateFiles).unwrap()),
        ),
        ("route", Box::new(Composite::new(StateFiles).route("/a/", disk.clone()).unwrap())),
        (
            "longer route",
            Box::new(
                Composite::new(StateFiles)
                    .route("/a/b", StateFiles)
                    .unwrap()
                    .route("/a", disk.clone().read_only())
                    .unwrap(),
            ),
        ),
    ];
    for (name, files) in backends {
        assert_eq!(conformance(&*files, "/a/b/c", &of_user(&["ada"])).await, [""; 0], "{name}");
    }
    assert_has(&conformance(&disk.read_only(), "/a/b/c", &Context::new()).await[0], "read-only");
}

#[tokio::test]
async fn a_store_is_shared_by_namespace_only() {
    let folder = tempfile::tempdir().unwrap();
    let postgres = Postgres::new().await;
    for files in [
        in_store(InMemory::new()),
        in_store(Database::connect(&postgres.url).await.unwrap()),
        in_store(Database::open(folder.path().join("db")).await.unwrap()),
    ] {
        files.write("/note", "mine".into(), &of_user(&["a", "b"])).await.unwrap();
        assert_eq!(files.download("/note", &of_user(&["a", "b"])).await.unwrap(), "mine");
        for other in [&["a"][..], &["a", "b", ""], &["a/b"], &["a\",\"b"], &["A", "b"], &[]] {
            assert_eq!(files.ls("/", &of_user(other)).await.unwrap().entries, []);
        }
        assert_eq!(files.ls("/", &Context::new()).await.unwrap_err().kind(), BackendErrorKind::Unavailable);
    }
}

#[tokio::test]
async fn nothing_leads_out_of_a_folder() {
    let (outer, context) = (tempfile::tempdir().unwrap(), &Context::new());
    let root = outer.path().join("root");
    fs::create_dir(&root).unwrap();
    fs::write(outer.path().join("secret"), "plum").unwrap();
    fs::write(root.join("a..b"), "fine").unwrap();
    let links = [
        ("up", "..".into()),
        ("out", outer.path().join("secret")),
        ("dangling", "../new".into()),
        ("loop", "loop".into()),
        ("in", root.join("a..b")),
    ];
    links.iter().for_each(|(name, target)| symlink(target, root.join(name)).unwrap());
    let files = DiskFiles::new(&root).unwrap();

    for path in ["../secret", "/../../secret", "up/secret", "out", "loop", "none/../up/secret"] {
        let error = files.download(path, context).await.unwrap_err().to_string();
        assert!(!error.contains(outer.path().to_str().unwrap()), "{error}");
    }
    for path in ["dangling", "up/new", "out"] {
        assert_has(files.write(path, "x".into(), context).await.unwrap_err(), "outside the root");
    }
    assert!(files.delete("up/secret", context).await.is_err() && files.delete("/", context).await.is_err());
    assert_eq!(files.grep(&Search::new("plum"), context).await.unwrap().items, []);
    assert_eq!(
        files
            .glob("*", None, context)
            .await
            .unwrap()
            .items
            .iter()
            .map(|entry| &entry.path)
            .collect::<Vec<_>>(),
        ["/a..b", "/in"]
    );
    assert_eq!(files.download("in", context).await.unwrap(), "fine");
    files.delete("out", context).await.unwrap();
    assert_eq!(
        (fs::read(outer.path().join("secret")).unwrap(), outer.path().join("new").exists()),
        (b"plum".into(), false)
    );
}

#[tokio::test]
async fn a_composite_is_one_tree() {
    let context = &of_user(&["ada"]);
    let store = in_store(InMemory::new());
    StateFiles.write("/deep/memories/hidden.md", "plum".into(), context).await.unwrap();
    let files = Composite::new(StateFiles).route("/deep/memories/", store.clone()).unwrap();
    for path in ["deep/memories/a.md", "/deep/memories2/b.md", "/deep/memories/../../c.md"] {
        files.write(path, "plum".into(), context).await.unwrap();
    }
    let paths = |entries: Vec<Entry>| entries.into_iter().map(|entry| entry.path).collect::<Vec<_>>();
    assert_eq!(paths(store.ls("/", context).await.unwrap().entries), ["/a.md"]);
    assert_eq!(
        paths(files.ls("/deep", context).await.unwrap().entries),
        ["/deep/memories", "/deep/memories2"]
    );
    assert_eq!(
        paths(files.glob("*.md", None, context).await.unwrap().items),
        ["/c.md", "/deep/memories/a.md", "/deep/memories2/b.md"]
    );
    assert_eq!(
        paths(files.glob("memories/*", Some("/deep"), context).await.unwrap().items),
        ["/deep/memories/a.md"]
    );
    let mut search = Search::new("plum");
    search.max_count = 2;
    let found = files.grep(&search, context).await.unwrap();
    assert_eq!(
        (found.items[1].path.as_str(), found.truncation),
        ("/deep/memories/a.md", Some(Truncation::Limit))
    );
    assert_has(
        files.download("/deep/memories/none", context).await.unwrap_err(),
        "'/deep/memories/none' not found",
    );
    assert_has(files.delete("/deep", context).await.unwrap_err(), "kept apart");
}

#[tokio::test]
async fn routes_to_the_state_are_kept_apart() {
    let (files, context) = (
        Composite::new(StateFiles).route("/x", StateFiles).unwrap().route("/y", StateFiles).unwrap(),
        &Context::new(),
    );
    for path in ["/a", "/x/a", "/y/a"] {
        files.write(path, path.into(), context).await.unwrap();
    }
    files.delete("/x", context).await.unwrap();
    let left = StateFiles.grep(&Search::new("a"), context).await.unwrap().items;
    assert_eq!(
        left.iter().map(|line| (&*line.path, &*line.text)).collect::<Vec<_>>(),
        [("/a", "/a"), ("/y/a", "/y/a")]
    );
}

#[tokio::test]
async fn a_protected_file_stays_as_it_is() {
    let (folder, context) = (tempfile::tempdir().unwrap(), &Context::new());
    fs::create_dir(folder.path().join("etc")).unwrap();
    fs::write(folder.path().join("etc/real"), "a").unwrap();
    symlink("etc/real", folder.path().join("config")).unwrap();
    let files = DiskFiles::new(folder.path()).unwrap().protect(folder.path().join("config"));
    for path in ["config", "etc/real", "etc"] {
        assert_has(files.delete(path, context).await.unwrap_err(), "read-only");
        assert_has(files.edit(path, &Edit::new("a", "b"), context).await.unwrap_err(), "read-only");
    }
    files.write("etc/other", "b".into(), context).await.unwrap();
}
