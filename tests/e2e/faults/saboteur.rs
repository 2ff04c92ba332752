//! Injects the faults. They are drawn from a shuffled deck, so that even a short run has every kind.

use std::{
    collections::{BTreeMap, BTreeSet},
    process::Stdio,
    time::Duration,
};

use berth_client::{Client, ErrorKind};

use super::{AWAKE, Notes, VISITORS, WARM, persist};
use crate::support::{engine::volumes_of, small_disk::SmallDisk, *};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Fault {
    ContainerKilled,
    ContainerRemoved,
    LinksCut,
    ServiceKilled,
    BackupCut,
    StorageRemoved,
    DataFolderFilled,
    TenantDeleted,
}

const DECK: [Fault; 8] = [
    Fault::ContainerKilled,
    Fault::ContainerRemoved,
    Fault::LinksCut,
    Fault::ServiceKilled,
    Fault::BackupCut,
    Fault::StorageRemoved,
    Fault::DataFolderFilled,
    Fault::TenantDeleted,
];

pub(super) struct Saboteur<'a> {
    service: &'a mut Service,
    disk: &'a SmallDisk,
    random: Seeded,
    notes: &'a Notes,
    /// How many of each kind took effect.
    pub(super) faults: BTreeMap<Fault, u64>,
    /// Every unit that was seen running.
    pub(super) units: BTreeSet<String>,
}

impl<'a> Saboteur<'a> {
    pub(super) fn new(
        service: &'a mut Service,
        disk: &'a SmallDisk,
        random: Seeded,
        notes: &'a Notes,
    ) -> Self {
        Self { service, disk, random, notes, faults: BTreeMap::new(), units: BTreeSet::new() }
    }

    pub(super) async fn run(&mut self, count: u64) {
        let mut deck = Vec::new();
        while self.faults.values().sum::<u64>() < count {
            if deck.is_empty() {
                deck = DECK.to_vec();
            }
            self.pause(3000).await;
            let index = self.random.below(deck.len());
            // The service may get to a container first. That fault then stays in the deck.
            if self.inject(deck[index]).await {
                *self.faults.entry(deck.swap_remove(index)).or_default() += 1;
            }
            let running = self.service.made.running();
            assert!(running.len() <= AWAKE + WARM, "the host's capacity was passed");
            self.units.extend(running.iter().map(|name| name.trim_start_matches("berth-").to_owned()));
        }
        self.notes.is_over.set(true);
    }

    async fn pause(&mut self, most_millis: usize) {
        tokio::time::sleep(Duration::from_millis(self.random.below(most_millis) as u64)).await;
    }

    fn pick(&mut self, mut names: Vec<String>) -> Option<String> {
        (!names.is_empty()).then(|| names.swap_remove(self.random.below(names.len())))
    }

    /// Returns whether it took effect.
    async fn inject(&mut self, fault: Fault) -> bool {
        let container = self.pick(self.service.made.running()).unwrap_or_default();
        match fault {
            Fault::ContainerKilled => return engine(&["kill", &container]).await,
            Fault::ContainerRemoved => return engine(&["rm", "--force", "--volumes", &container]).await,
            Fault::StorageRemoved => return self.remove_storage().await,
            Fault::BackupCut => self.cut_backup().await,
            Fault::TenantDeleted => return self.delete_tenant().await,
            Fault::LinksCut => self.service.engine().cut(),
            Fault::ServiceKilled => self.service.restart().await,
            Fault::DataFolderFilled => self.fill_data_folder().await,
        }
        true
    }

    /// Kills the service during a backup, and then the backup.
    async fn cut_backup(&mut self) {
        let mut backup = self.service.command(&["backup", "create", "backups", "--keep=1"]).spawn().unwrap();
        self.pause(1500).await;
        self.service.restart().await;
        self.pause(1000).await;
        let _ = backup.kill().await;
    }

    /// The sandbox may be at work, so this races with the service making its container again.
    async fn remove_storage(&mut self) -> bool {
        let client = self.service.client();
        let sandboxes = persist(async || client.list().await).await.unwrap();
        let users = sandboxes.into_iter().filter(|info| !info.key.ends_with("-fork"));
        let units = users.map(|info| info.unit).filter(|unit| !unit.is_empty());
        let Some(unit) = self.pick(units.collect()) else { return false };
        let is_held = self.notes.held.borrow().contains(&unit);
        let volumes = volumes_of(&unit);
        self.notes.aimed_at.borrow_mut().insert(unit.clone());
        let has_removed = std::fs::remove_file(self.service.disk_of(&unit)).is_ok();
        engine(&["rm", "--force", &format!("berth-{unit}")]).await;
        for volume in volumes {
            engine(&["volume", "rm", &volume]).await;
        }
        is_held && has_removed && self.notes.removed.borrow_mut().insert(unit)
    }

    async fn fill_data_folder(&mut self) {
        self.disk.fill();
        self.pause(1500).await;
        if self.random.below(2) == 0 {
            self.service.kill();
            self.disk.fill();
            self.service.launch().await;
        }
        self.pause(1500).await;
        self.disk.free();
    }

    /// Half the time, the service is killed during the deletion.
    async fn delete_tenant(&mut self) -> bool {
        let (client, notes) = (self.service.client(), self.notes);
        let tenants = persist(async || client.tenants().await).await.unwrap();
        if tenants.iter().all(|tenant| tenant.name != VISITORS) {
            return false;
        }
        notes.deletions_begun.update(|count| count + 1);
        let kill = async {
            if self.random.below(2) == 0 {
                self.pause(100).await;
                self.service.restart().await;
            }
        };
        tokio::join!(delete_visitors(&client), kill);
        notes.deletions_done.update(|count| count + 1);
        true
    }
}

pub(super) async fn delete_visitors(admin: &Client) {
    if let Err(error) = persist(async || admin.force_delete_tenant(VISITORS).await).await {
        assert_eq!(error.kind(), ErrorKind::TenantNotFound, "{error}");
    }
}

async fn engine(args: &[&str]) -> bool {
    let mut command = tokio::process::Command::new("docker");
    command.args(args).stdout(Stdio::null()).stderr(Stdio::null());
    command.status().await.unwrap().success()
}
