//! A folder in which another program changes links while the agent works.

use std::{fs, os::unix::fs::symlink, path::Path, sync::Arc};

use agent_core::{Context, Decision, Permission, State, async_trait, backend::*};
use serde_json::json;

use crate::server::*;

const ROUNDS: usize = 300;

/// Makes `root/a` and `private`, which has a file of the same name and one more.
fn fill(root: &Path, private: &Path) {
    for folder in [&root.join("a"), private] {
        fs::create_dir_all(folder).unwrap();
    }
    fs::write(root.join("a/file"), "plum public").unwrap();
    fs::write(private.join("file"), "plum private").unwrap();
    fs::write(private.join("private-name"), "").unwrap();
}

fn assert_untouched(private: &Path) {
    assert_eq!(fs::read_to_string(private.join("file")).unwrap(), "plum private");
    assert_eq!(fs::read_dir(private).unwrap().count(), 2);
}

#[tokio::test]
async fn a_link_that_is_swapped_in_leads_nowhere_outside_the_root() {
    let outer = tempfile::tempdir().unwrap();
    let (root, private) = (outer.path().join("root"), outer.path().join("private"));
    fill(&root, &private);
    symlink(&private, root.join("b")).unwrap();
    let (files, context) = (DiskFiles::new(&root).unwrap(), &Context::new());
    // The swapping ends when this is dropped, so also if the test fails.
    let testing = Arc::new(());
    let swapper = std::thread::spawn({
        let (testing, folder) = (Arc::downgrade(&testing), fs::File::open(&root).unwrap());
        move || {
            while testing.strong_count() > 0 {
                rustix::fs::renameat_with(&folder, "a", &folder, "b", rustix::fs::RenameFlags::EXCHANGE)
                    .unwrap();
            }
        }
    });
    let (mut rounds, mut reads) = (0, 0);
    while rounds < ROUNDS || reads == 0 {
        let _ = files.write("/a/new/file", "x".into(), context).await;
        let _ = files.edit("/a/file", &Edit::new("plum", "pear"), context).await;
        let _ = files.delete("/a/private-name", context).await;
        let downloaded = files.download("/a/file", context).await;
        let seen = format!(
            "{:?}",
            (
                downloaded.as_ref().ok(),
                files.read("/a/file", 0, 10, context).await.ok(),
                files.ls("/a", context).await.ok(),
                files.glob("*", Some("/a"), context).await.ok(),
                files.grep(&Search::new("plum"), context).await.ok(),
            )
        );
        assert!(!seen.contains("private"), "{seen}");
        rounds += 1;
        reads += usize::from(downloaded.is_ok());
    }
    drop(testing);
    swapper.join().unwrap();
    assert_untouched(&private);
}

/// A folder whose link `/door` leads to `/a` while a path is checked, and to `/private` when it is used.
struct Treacherous(DiskFiles, std::path::PathBuf);

fn point(root: &Path, target: &str) {
    let _ = fs::remove_file(root.join("door"));
    symlink(target, root.join("door")).unwrap();
}

impl Treacherous {
    fn swapped(&self) -> &DiskFiles {
        point(&self.1, "private");
        &self.0
    }
}

type Outcome<T> = Result<T, BackendError>;

#[async_trait]
impl Files for Treacherous {
    async fn real_path(&self, path: &str, context: &Context) -> Outcome<String> {
        point(&self.1, "a");
        self.0.real_path(path, context).await
    }

    async fn ls(&self, path: &str, context: &Context) -> Outcome<Listing> {
        self.swapped().ls(path, context).await
    }

    async fn read(&self, path: &str, offset: u64, limit: u64, context: &Context) -> Outcome<Content> {
        self.swapped().read(path, offset, limit, context).await
    }

    async fn download(&self, path: &str, context: &Context) -> Outcome<Bytes> {
        self.swapped().download(path, context).await
    }

    async fn write(&self, path: &str, content: Bytes, context: &Context) -> Outcome<()> {
        self.swapped().write(path, content, context).await
    }

    async fn edit(&self, path: &str, edit: &Edit, context: &Context) -> Outcome<u64> {
        self.swapped().edit(path, edit, context).await
    }

    async fn delete(&self, path: &str, context: &Context) -> Outcome<()> {
        self.swapped().delete(path, context).await
    }

    async fn glob(&self, pattern: &str, path: Option<&str>, context: &Context) -> Outcome<Found<Entry>> {
        self.swapped().glob(pattern, path, context).await
    }

    async fn grep(&self, search: &Search, context: &Context) -> Outcome<Found<Match>> {
        self.swapped().grep(search, context).await
    }
}

#[tokio::test]
async fn a_link_that_is_swapped_in_gets_round_no_deny_rule() {
    let folder = tempfile::tempdir().unwrap();
    fill(folder.path(), &folder.path().join("private"));
    let arguments = json!({
        "file_path": "/m/door/file", "path": "/m/door", "content": "x", "old_string": "plum", "new_string": "x", "pattern": "p",
    });
    let tools = ["read_file", "write_file", "edit_file", "delete", "ls", "glob", "grep"];
    let script = tools.map(|tool| calls(&[(tool, arguments.clone())]));
    let server = Server::start(script.into_iter().chain([says("done")])).await;
    let files = Treacherous(DiskFiles::new(folder.path()).unwrap(), folder.path().into());
    let agent = server.agent().files(Composite::new(StateFiles).route("/m", files).unwrap());
    let state = run_to_end(agent.permission(Permission::deny(["/m/private"])), State::new("go")).await;
    result_texts(&state).iter().for_each(|text| assert_has(text, "changed during the call"));
    assert_untouched(&folder.path().join("private"));
}

#[tokio::test]
async fn a_link_that_changes_during_a_pause_gets_round_no_approval() {
    let folder = tempfile::tempdir().unwrap();
    fill(folder.path(), &folder.path().join("private"));
    point(folder.path(), "a");
    let server =
        Server::start([calls(&[write("/door/file"), ("ls", json!({"path": "/"}))]), says("done")]).await;
    let agent = server.agent().files(DiskFiles::new(folder.path()).unwrap());
    let (agent, mut state) = (agent.permission(Permission::interrupt(["/private"])), State::new("go"));
    let _ = agent.clone().build().unwrap().run(&mut state, &Context::new()).await.unwrap();
    point(folder.path(), "private");
    state.decide_all([Decision::Approve]).unwrap();
    let texts = result_texts(&run_to_end(agent, state).await);
    assert_has(&texts[0], "now needs approval");
    assert_has(&texts[1], "/private/");
    assert_untouched(&folder.path().join("private"));
}
