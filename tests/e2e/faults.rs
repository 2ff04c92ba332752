//! Many keys at work while the service is killed, containers are killed and removed, and links are cut.
//!
//! `BERTH_TEST_FAULTS` and `BERTH_TEST_SEED` choose a longer or another run.

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    process::Stdio,
    time::Duration,
};

use berth_client::{AuditQuery, Client, Command, End, ErrorKind, EventQuery, Result, Sandbox, SandboxState};
use futures_util::future::join_all;

use crate::support::{engine::*, *};

const KEYS: usize = 8;
/// Fewer than there are keys, so that sandboxes are evicted all the time.
const AWAKE: usize = 6;
const WARM: usize = 1;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// What the service has acknowledged to one user.
#[derive(Default)]
struct User {
    sandbox: Option<Sandbox>,
    files: BTreeMap<String, String>,
    /// Each appended its id to `tally`.
    commands: BTreeSet<String>,
    done: [usize; 3],
}

/// Repeats through whatever a fault may cause. Any other error fails the test.
async fn persist<T>(attempt: impl AsyncFn() -> Result<T>) -> T {
    use ErrorKind::*;
    let began = std::time::Instant::now();
    loop {
        match attempt().await {
            Ok(value) => return value,
            Err(error) => {
                let passing = [
                    Unavailable,
                    Unreachable,
                    RuntimeUnavailable,
                    SandboxFailed,
                    SandboxStopped,
                    QuotaExceeded,
                    HostFull,
                    OutcomeUnknown,
                ];
                assert!(
                    passing.contains(&error.kind()) && began.elapsed() < PATIENCE,
                    "{:?}: {error}",
                    error.kind()
                );
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

impl User {
    async fn step(&mut self, client: &Client, key: &str, random: &mut Seeded) {
        if self.sandbox.is_none() {
            self.sandbox = Some(persist(async || client.sandbox(key).await).await);
        }
        let (sandbox, name) = (self.sandbox.clone().unwrap(), format!("n{:x}", random.next()));
        match random.below(40) {
            0 => {
                self.verify().await;
                persist(async || sandbox.destroy().await).await;
                *self = Self { done: self.done, ..Self::default() };
            }
            1 => {
                let snapshot = persist(async || sandbox.snapshot("").await).await;
                persist(async || sandbox.restore(&snapshot.id).await).await;
                self.done[2] += 1;
            }
            2 => persist(async || sandbox.stop().await).await,
            3..20 => {
                let content = random.next().to_string().repeat(1 + random.below(2000));
                persist(async || sandbox.write(&name, content.clone()).await).await;
                self.files.insert(name, content);
                self.done[0] += 1;
            }
            _ => {
                let command =
                    Command::shell(format!("echo {name} >> tally; sleep 0.{}", random.below(4))).id(&name);
                // One that is lost may or may not have got as far as its line.
                if persist(async || sandbox.run(command.clone()).await).await.outcome.end == End::Exited(0) {
                    self.commands.insert(name);
                    self.done[1] += 1;
                }
            }
        }
    }

    async fn verify(&self) {
        let Some(sandbox) = &self.sandbox else { return };
        let read = async |name: &str| match persist(async || {
            Ok(sandbox.stat(name).await.map_err(|error| error.kind()))
        })
        .await
        {
            Err(ErrorKind::FileNotFound) => String::new(),
            _ => String::from_utf8(persist(async || sandbox.download(name).await?.bytes().await).await)
                .unwrap(),
        };
        for (name, content) in &self.files {
            assert!(read(name).await == *content, "{}: the write of {name} was lost", sandbox.key());
        }
        let tally = read("tally").await;
        let ran: BTreeSet<String> = tally.lines().map(String::from).collect();
        assert_eq!(ran.len(), tally.lines().count(), "{}: a command ran twice", sandbox.key());
        assert!(ran.is_superset(&self.commands), "{}: a command's write was lost", sandbox.key());
    }
}

async fn inject(service: &mut Service, random: &mut Seeded) -> &'static str {
    let running = service.made.running();
    let victim = running.get(random.below(running.len().max(1))).map_or("", String::as_str);
    // The service may get there first, and then the engine refuses.
    let engine = async |args: &[&str]| {
        tokio::process::Command::new("docker")
            .args(args)
            .arg(victim)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .status()
            .await
            .unwrap()
            .success()
    };
    match random.below(4) {
        0 if engine(&["kill"]).await => "container killed",
        1 if engine(&["rm", "--force", "--volumes"]).await => "container removed",
        2 => {
            service.engine().cut();
            "links cut"
        }
        _ => {
            service.restart().await;
            "service killed"
        }
    }
}

#[tokio::test]
async fn nothing_is_lost_repeated_exceeded_or_leaked() {
    let (seed, count) = (setting("BERTH_TEST_SEED", 1), setting("BERTH_TEST_FAULTS", 24));
    let config = format!(
        "reconcile_every = \"1s\"\n[quota]\nsandboxes = {KEYS}\nmemory = \"{}MiB\"\n[capacity]\nsandboxes = {}\nevict_after = \"1ms\"\n\
         [templates.default]\nimage = \"berth-test-busybox\"\nmemory = \"64MiB\"\nwarm = {WARM}\npause_after = \"500ms\"",
        AWAKE * 64,
        AWAKE + WARM,
    );
    let mut service = Service::prepare(&config).proxied().started().await;
    let (client, over, mut faults) = (service.client(), Cell::new(false), BTreeMap::<_, u32>::new());
    let mut units = BTreeSet::new();
    let users = join_all((0..KEYS).map(async |index| {
        let (mut user, mut random) = (User::default(), Seeded(seed << 8 | index as u64));
        while !over.get() {
            user.step(&client, &format!("user-{index}"), &mut random).await;
            tokio::time::sleep(Duration::from_millis(random.below(60).pow(2) as u64 / 5)).await;
        }
        user
    }));
    let saboteur = async {
        let mut random = Seeded(seed);
        for _ in 0..count {
            tokio::time::sleep(Duration::from_millis(random.below(3000) as u64)).await;
            *faults.entry(inject(&mut service, &mut random).await).or_default() += 1;
            let running = service.made.running();
            assert!(running.len() <= AWAKE + WARM, "the host's capacity was passed");
            units.extend(running.iter().map(|name| name.trim_start_matches("berth-").to_owned()));
        }
        over.set(true);
    };
    let (users, ()) = tokio::join!(users, saboteur);

    for user in &users {
        user.verify().await;
    }
    let commands = audited_commands(&client).await;
    assert!(users.iter().all(|user| user.commands.is_subset(&commands)), "a command is not in the audit log");
    let most_awake = most_awake(&client).await;
    assert!(most_awake <= AWAKE, "the tenant's quota was passed");
    for info in client.list().await.unwrap() {
        persist(async || client.get(&info.key).await?.destroy().await).await;
    }
    until("no command counts", async || client.usage().await.unwrap().commands == 0).await;
    service.configure("reconcile_every = \"1s\"");
    service.restart().await;
    service.until_nothing_is_left().await;
    until("no loop device is left", async || units.iter().all(|unit| loop_devices(unit) == 0)).await;

    let [writes, commands, restores] =
        std::array::from_fn(|index| users.iter().map(|user| user.done[index]).sum::<usize>());
    println!(
        "seed {seed}: {faults:?}; {writes} writes, {commands} commands, {restores} restores; at most {most_awake} awake"
    );
    assert!(writes > 0 && commands > 0);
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
