//! Many keys at work while faults are injected. [`saboteur`] lists the faults.
//!
//! `BERTH_TEST_FAULTS` and `BERTH_TEST_SEED` choose a longer or another run.

mod saboteur;
mod user;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    time::{Duration, Instant},
};

use berth_client::{AuditQuery, Client, ErrorKind, EventQuery, NewToken, Result, SandboxState};
use futures_util::future::join_all;

use self::{saboteur::Saboteur, user::User};
use crate::support::{engine::*, *};

const KEYS: usize = 8;
/// Fewer than there are keys, so that sandboxes are evicted all the time.
const AWAKE: usize = 6;
const WARM: usize = 1;
/// This tenant is deleted again and again while its one user works.
const VISITORS: &str = "visitors";

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// What the saboteur did and what the users were told, so that the two can be compared.
#[derive(Default)]
struct Notes {
    is_over: Cell<bool>,
    /// The units that a user has been given. Any other is still being made, and holds nothing of theirs.
    held: RefCell<BTreeSet<String>>,
    /// The units whose volumes the saboteur has tried to remove, and those where it succeeded.
    aimed_at: RefCell<BTreeSet<String>>,
    removed: RefCell<BTreeSet<String>>,
    /// The units for which a user got `StorageLost`.
    reported: RefCell<BTreeSet<String>>,
    /// The units that a user gave up with a restore, a destroy or a move to a warm container, and so could lose nothing by.
    given_up: RefCell<BTreeSet<String>>,
    deletions_begun: Cell<u32>,
    deletions_done: Cell<u32>,
}

/// Repeats through whatever passes by itself, and gives any other error to the caller.
async fn persist<T>(attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    use ErrorKind::*;
    let passing = [
        Unavailable,
        Unreachable,
        RuntimeUnavailable,
        SandboxFailed,
        SandboxStopped,
        QuotaExceeded,
        HostFull,
        OutcomeUnknown,
        DataFolderFull,
    ];
    let began = Instant::now();
    loop {
        match attempt().await {
            Err(error) if passing.contains(&error.kind()) => {
                assert!(began.elapsed() < PATIENCE, "{:?}: {error}", error.kind());
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            result => return result,
        }
    }
}

#[tokio::test]
async fn nothing_is_repeated_exceeded_leaked_or_silently_lost() {
    let (seed, count) = (setting("BERTH_TEST_SEED", 1), setting("BERTH_TEST_FAULTS", 24));
    let config = format!(
        "reconcile_every = '1s'\n[quota]\nsandboxes = {}\nmemory = '{}MiB'\n\
         [capacity]\nsandboxes = {}\nevict_after = '1ms'\n\
         [templates.default]\nimage = 'berth-test-busybox'\nmemory = '64MiB'\nwarm = {WARM}\npause_after = '500ms'",
        2 * KEYS,
        AWAKE * 64,
        AWAKE + WARM,
    );
    let (mut service, disk) = Service::on_small_disk(&config, 128);
    service = service.on_chosen_database().proxied().started().await;
    let (client, notes) = (service.client(), Notes::default());

    let users = join_all((0..KEYS).map(async |index| {
        let mut user = User::new(&client, &format!("user-{index}"), Seeded(seed << 8 | index as u64), &notes);
        user.work().await.unwrap();
        user
    }));
    let visits = visit(&client, service.url.clone(), seed, &notes);
    let mut saboteur = Saboteur::new(&mut service, &disk, Seeded(seed), &notes);
    let (mut users, visits, ()) = tokio::join!(users, visits, saboteur.run(count));
    let Saboteur { faults, units, .. } = saboteur;

    saboteur::delete_visitors(&client).await;
    for user in &mut users {
        user.finish().await.unwrap();
    }
    let (removed, reported) = (notes.removed.take(), notes.reported.take());
    let unreported = &removed - &reported;
    let silent = &unreported - &notes.given_up.take();
    assert!(silent.is_empty(), "the loss of these units was never reported: {silent:?}");
    let commands = audited_commands(&client).await;
    assert!(users.iter().all(|user| user.ids.is_subset(&commands)), "a command is not in the audit log");
    let most_awake = most_awake(&client).await;
    assert!(most_awake <= AWAKE, "the tenant's quota was passed");
    assert_backups_are_sound(&service).await;
    assert_nothing_leaks(&mut service, &units).await;

    let writes: usize = users.iter().map(|user| user.writes).sum();
    let restores: usize = users.iter().map(|user| user.restores).sum();
    let commands: usize = users.iter().map(|user| user.ids.len()).sum();
    let forks: usize = users.iter().map(|user| user.forks).sum();
    println!("seed {seed}: {faults:?}");
    println!(
        "{writes} writes, {commands} commands, {restores} restores, {forks} forks; at most {most_awake} awake"
    );
    println!(
        "{} losses: {} reported, and {} of storage that its user was giving up; {visits} tenants began empty",
        removed.len(),
        removed.len() - unreported.len(),
        unreported.len(),
    );
    assert!(writes > 0 && commands > 0 && !reported.is_empty() && visits > 1);
}

/// Works in the tenant [`VISITORS`], and makes it again after each deletion. Returns how often it was made.
async fn visit(admin: &Client, url: String, seed: u64, notes: &Notes) -> u64 {
    let mut visits = 0;
    while !notes.is_over.get() {
        until("the deletion ends", async || notes.deletions_done == notes.deletions_begun).await;
        let deletions_before = notes.deletions_begun.get();
        let visit = async {
            let token = persist(async || admin.create_token(NewToken::new().tenant(VISITORS)).await).await?.1;
            let client = Client::builder().url(&url).token(token).build().unwrap();
            assert_eq!(persist(async || client.list().await).await?.len(), 0);
            assert_eq!(persist(async || client.snapshots(None).await).await?.len(), 0);
            visits += 1;
            User::new(&client, "visitor", Seeded(seed << 16 | visits), notes).work().await
        };
        if let Err(error) = visit.await {
            use ErrorKind::*;
            let says_deleted = [Unauthenticated, TenantNotFound, SandboxNotFound, SnapshotNotFound];
            let was_deleted = notes.deletions_begun.get() > deletions_before;
            assert!(was_deleted && says_deleted.contains(&error.kind()), "{:?}: {error}", error.kind());
        }
    }
    visits
}

/// After backups that were cut short, the next one is whole, and nothing else is left.
async fn assert_backups_are_sound(service: &Service) {
    let id = service.berth(&["backup", "create", "backups", "--keep=1"]).await.ok();
    service.berth(&["backup", "verify", "backups", "--backup", id.trim()]).await.ok();
    let [backup] = &service.json(&["backup", "ls", "backups"]).await.as_array().unwrap().clone()[..] else {
        panic!("not one backup")
    };
    let parts = 1 + backup["workspaces"].as_u64().unwrap() + backup["snapshots"].as_u64().unwrap();
    assert_eq!(std::fs::read_dir(service.path("backups/manifests")).unwrap().count() as u64, parts);
}

async fn assert_nothing_leaks(service: &mut Service, units: &BTreeSet<String>) {
    let client = service.client();
    for key in (0..KEYS).map(|index| format!("user-{index}")) {
        persist(async || client.erase_user(&key).await).await.unwrap();
    }
    until("no command counts", async || client.usage().await.unwrap().commands == 0).await;
    service.configure("reconcile_every = '1s'");
    service.restart().await;
    service.until_nothing_is_left().await;
    until("no snapshot is left", async || service.snapshot_files() + service.chunk_files() == 0).await;
    until("no loop device is left", async || units.iter().all(|unit| loop_devices(unit) == 0)).await;
}

async fn audited_commands(client: &Client) -> BTreeSet<String> {
    let (mut ids, mut token) = (BTreeSet::new(), None);
    loop {
        let page = client.audit(&AuditQuery::new().action("command"), 1000, token.as_deref()).await.unwrap();
        ids.extend(page.records.into_iter().map(|record| record.id));
        token = page.next;
        if token.is_none() {
            return ids;
        }
    }
}

/// The most sandboxes that were ever awake at once, by the stored events.
async fn most_awake(client: &Client) -> usize {
    let (mut events, mut awake, mut most) =
        (client.events(EventQuery::new().stored_only()).await.unwrap(), BTreeSet::new(), 0);
    while let Some(event) = events.next().await.unwrap() {
        match event.state {
            SandboxState::Stopped | SandboxState::Destroyed => awake.remove(&event.sandbox_id),
            SandboxState::Destroying => false,
            _ => awake.insert(event.sandbox_id),
        };
        most = most.max(awake.len());
    }
    most
}
