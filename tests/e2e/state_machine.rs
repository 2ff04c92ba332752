//! Seeded random operations on real sandboxes, checked against a model of what each should do.

use std::collections::{BTreeMap, HashMap};

use berth_client::{Client, ErrorKind, EventQuery, SandboxState, SandboxState::*};

use crate::support::{engine::*, *};

const KEYS: [&str; 4] = ["a", "b", "c", "d"];
const QUOTA: usize = 3;
const STEPS: usize = 90;

#[derive(Clone, Default)]
struct Modelled {
    id: String,
    /// The content of its one file.
    content: String,
    awake: bool,
    starts: u64,
}

impl Modelled {
    fn wake(&mut self) {
        self.starts += u64::from(!self.awake);
        self.awake = true;
    }

    /// Unless its disk shares blocks, a snapshot or a fork starts a stopped sandbox, and stops it again afterwards.
    fn copy(&mut self, shares_blocks: bool) {
        self.starts += u64::from(!self.awake && !shares_blocks);
    }
}

#[derive(Default)]
struct Model {
    sandboxes: BTreeMap<&'static str, Modelled>,
    snapshots: Vec<(String, String)>,
}

fn may_follow(before: Option<SandboxState>, after: SandboxState) -> bool {
    match (before, after) {
        (None, Creating | Running) | (Some(Creating | Starting | Paused | Restoring), Running) => true,
        (Some(Running), Paused | Restoring) | (Some(Stopping), Stopped) | (Some(Stopped), Starting) => true,
        (Some(Running | Paused | Starting | Restoring), Stopping) | (Some(Destroying), Destroyed) => true,
        (Some(before), Destroying) => !matches!(before, Destroying | Destroyed),
        _ => false,
    }
}

#[tokio::test]
async fn random_operations_match_the_model() {
    let seeds = std::env::var("BERTH_TEST_SEED").map_or(vec![1, 2], |seed| vec![seed.parse().unwrap()]);
    for seed in seeds {
        let template =
            format!("image = \"berth-test-busybox\"\npause_after = \"400ms\"\nwarm = {}", seed % 2);
        let mut service =
            Service::with(&format!("[quota]\nsandboxes = {QUOTA}\n[templates.default]\n{template}")).await;
        let (client, mut model, mut random) = (service.client(), Model::default(), Seeded(seed));
        for step in 0..STEPS {
            let (key, operation) = (KEYS[random.below(KEYS.len())], random.below(12));
            println!("seed {seed}, step {step}: operation {operation} on {key}");
            apply(&mut service, &client, &mut model, &mut random, key, operation).await;
            let listed = client.list().await.unwrap().into_iter().map(|info| {
                assert!(matches!(info.state, Running | Paused | Stopped), "{info:?}");
                (info.key, info.id, info.state != Stopped, info.starts)
            });
            let expected = model
                .sandboxes
                .iter()
                .map(|(key, one)| (key.to_string(), one.id.clone(), one.awake, one.starts));
            assert_eq!(listed.collect::<Vec<_>>(), expected.collect::<Vec<_>>());
        }

        let (mut events, mut states) =
            (client.events(EventQuery::new().stored_only()).await.unwrap(), HashMap::new());
        while let Some(event) = events.next().await.unwrap() {
            let before = states.insert(event.sandbox_id.clone(), event.state);
            assert!(may_follow(before, event.state), "{before:?} then {event:?}");
        }
        assert_eq!(states.values().filter(|state| **state != Destroyed).count(), model.sandboxes.len());
    }
}

async fn apply(
    service: &mut Service,
    client: &Client,
    model: &mut Model,
    random: &mut Seeded,
    key: &'static str,
    operation: usize,
) {
    let is_full = model.sandboxes.len() == QUOTA;
    let Some(mut modelled) = model.sandboxes.get(key).cloned() else {
        assert_fails(client.get(key).await, ErrorKind::SandboxNotFound, key);
        if is_full {
            return assert_fails(client.sandbox(key).await, ErrorKind::QuotaExceeded, "3 sandboxes");
        }
        let id = client.sandbox(key).await.unwrap().id().to_owned();
        model.sandboxes.insert(key, Modelled { id, awake: true, starts: 1, ..Default::default() });
        return;
    };
    let sandbox = client.get(key).await.unwrap();
    let info = sandbox.info().await.unwrap();
    let container = format!("berth-{}", info.unit);
    match operation {
        0..=2 => {
            let added = random.next().to_string();
            modelled.content += &added;
            modelled.wake();
            assert_eq!(sh(&sandbox, &format!("printf {added} >> f; cat f")).await, modelled.content);
        }
        3 => {
            sandbox.stop().await.unwrap();
            modelled.awake = false;
        }
        4 => {
            sandbox.destroy().await.unwrap();
            model.sandboxes.remove(key);
            return;
        }
        5 if modelled.awake => until_state(&sandbox, Paused).await,
        6 => {
            // It may be gone already.
            std::process::Command::new("docker").args(["rm", "--force", &container]).output().unwrap();
            modelled.awake = false;
            modelled.wake();
            assert_eq!(sh(&sandbox, "touch f; cat f").await, modelled.content);
        }
        7 => service.restart().await,
        8 => {
            model.snapshots.push((sandbox.snapshot("").await.unwrap().id, modelled.content.clone()));
            modelled.copy(info.shares_blocks);
        }
        9 if !model.snapshots.is_empty() => {
            let (id, content) = &model.snapshots[random.below(model.snapshots.len())];
            sandbox.restore(id).await.unwrap();
            modelled.wake();
            (modelled.content, modelled.starts) = (content.clone(), modelled.starts + 1);
            assert_eq!(sh(&sandbox, "touch f; cat f").await, modelled.content);
            assert!(!docker(&["ps", "--all", "--format", "{{.Names}}"]).contains(&container));
        }
        10 => {
            let new_key = KEYS[random.below(KEYS.len())];
            let forked = sandbox.fork(new_key).await;
            modelled.copy(info.shares_blocks);
            if model.sandboxes.contains_key(new_key) {
                assert_fails(forked, ErrorKind::SandboxExists, new_key);
            } else if is_full {
                assert_fails(forked, ErrorKind::QuotaExceeded, "3 sandboxes");
            } else {
                model.sandboxes.insert(
                    new_key,
                    Modelled { id: forked.unwrap().id().into(), awake: true, starts: 1, ..modelled.clone() },
                );
            }
        }
        _ => {
            assert_eq!(client.sandbox(key).await.unwrap().id(), modelled.id);
            modelled.wake();
        }
    }
    model.sandboxes.insert(key, modelled);
}
