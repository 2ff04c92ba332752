//! Keeps a service away from the units of other instances.
//!
//! A copy of a database names the same units as the original. If the copy is served under another
//! instance name, those units are not its own: it sees them as lost, as it would on a new host.

use std::{collections::HashMap, path::PathBuf};

use async_trait::async_trait;
use berth_proto::v1::{DiskLimit, Isolation, ProcessLimit};

use super::{
    GuestState, ImageNeeds, Inventory, PullProgress, Result, Runtime, RuntimeError, SharedDisks, Stream,
};
use crate::{Finding, config::Template, domain::KeptImage};

/// A runtime that never changes, or connects to, a unit of another instance.
pub(crate) struct OwnUnits {
    runtime: Box<dyn Runtime>,
    /// The instance of each foreign unit. The database cannot learn of further ones while it is served.
    foreign: HashMap<String, String>,
}

impl OwnUnits {
    /// The caller must hold the instance's lock.
    pub(crate) async fn of(runtime: Box<dyn Runtime>) -> Result<Self> {
        let mut foreign = runtime.list_storage().await?.foreign_units;
        if !foreign.is_empty() {
            // Volumes keep their first labels, so a unit is this instance's if its guest has this
            // instance's label.
            let guests = runtime.survey().await?;
            foreign.retain(|unit, _| !guests.contains_key(unit));
        }
        Ok(Self { runtime, foreign })
    }

    fn is_foreign(&self, unit: &str) -> bool {
        self.foreign.contains_key(unit)
    }

    /// The runtime, if the unit is this instance's.
    fn runtime_for(&self, unit: &str) -> Result<&dyn Runtime> {
        match self.foreign.get(unit) {
            None => Ok(&*self.runtime),
            Some(instance) => Err(RuntimeError::Lost(format!(
                "its files belong to the instance {instance:?}, and only a service with that `instance` can use them"
            ))),
        }
    }
}

#[async_trait]
impl Runtime for OwnUnits {
    async fn start(&self, unit: &str, template: &Template) -> Result<DiskLimit> {
        self.runtime_for(unit)?.start(unit, template).await
    }

    async fn resume(&self, unit: &str, template: &Template) -> Result<DiskLimit> {
        self.runtime_for(unit)?.resume(unit, template).await
    }

    async fn check_storage(&self, unit: &str) -> Result<()> {
        self.runtime_for(unit)?.check_storage(unit).await
    }

    async fn revive(&self, unit: &str, fallback: &Template) -> Result<()> {
        self.runtime_for(unit)?.revive(unit, fallback).await
    }

    async fn connect(&self, unit: &str) -> Result<Box<dyn Stream>> {
        self.runtime_for(unit)?.connect(unit).await
    }

    async fn set_paused(&self, unit: &str, paused: bool) -> Result<()> {
        self.runtime_for(unit)?.set_paused(unit, paused).await
    }

    async fn guest_state(&self, unit: &str) -> Result<GuestState> {
        if self.is_foreign(unit) {
            return Ok(GuestState::Stopped);
        }
        self.runtime.guest_state(unit).await
    }

    async fn recent_log(&self, unit: &str) -> String {
        if self.is_foreign(unit) {
            return String::new();
        }
        self.runtime.recent_log(unit).await
    }

    async fn exit_cause(&self, unit: &str) -> String {
        match self.runtime_for(unit) {
            Ok(runtime) => runtime.exit_cause(unit).await,
            Err(cause) => cause.to_string(),
        }
    }

    async fn stop(&self, unit: &str) -> Result<()> {
        if self.is_foreign(unit) {
            return Ok(());
        }
        self.runtime.stop(unit).await
    }

    async fn destroy(&self, unit: &str) -> Result<()> {
        if self.is_foreign(unit) {
            return Ok(());
        }
        self.runtime.destroy(unit).await
    }

    fn findings(&self) -> Vec<Finding> {
        self.runtime.findings()
    }

    async fn test_isolation(&self, template: &Template) -> Result<Option<Finding>> {
        self.runtime.test_isolation(template).await
    }

    fn location(&self) -> String {
        self.runtime.location()
    }

    fn host_memory(&self) -> Option<u64> {
        self.runtime.host_memory()
    }

    fn storage_folder(&self) -> Option<PathBuf> {
        self.runtime.storage_folder()
    }

    /// Each instance has a pool of its own, so these reach no foreign unit.
    fn shared_disks(&self) -> Option<&dyn SharedDisks> {
        self.runtime.shared_disks()
    }

    fn starts_at_once(&self) -> usize {
        self.runtime.starts_at_once()
    }

    fn can_pause(&self) -> bool {
        self.runtime.can_pause()
    }

    fn process_limit(&self) -> ProcessLimit {
        self.runtime.process_limit()
    }

    async fn check(&self, template: &Template) -> Result<String> {
        self.runtime.check(template).await
    }

    async fn pull(&self, image: &KeptImage) -> Result<PullProgress> {
        self.runtime.pull(image).await
    }

    async fn keep_image(&self, unit: &str, asked: &KeptImage) -> Result<KeptImage> {
        self.runtime_for(unit)?.keep_image(unit, asked).await
    }

    async fn tidy_images(&self, needs: &ImageNeeds) -> Result<()> {
        self.runtime.tidy_images(needs).await
    }

    fn isolation(&self, template: &Template) -> Isolation {
        self.runtime.isolation(template)
    }

    fn host_kernel(&self) -> Option<&str> {
        self.runtime.host_kernel()
    }

    fn disk_limit(&self, template: &Template) -> DiskLimit {
        self.runtime.disk_limit(template)
    }

    async fn survey(&self) -> Result<HashMap<String, GuestState>> {
        self.runtime.survey().await
    }

    async fn list_storage(&self) -> Result<Inventory> {
        self.runtime.list_storage().await
    }

    async fn tidy(&self, all: bool) {
        self.runtime.tidy(all).await
    }

    async fn lock_holder(&self, name: &str) -> Result<Option<String>> {
        self.runtime.lock_holder(name).await
    }

    async fn make_lock(&self, name: &str, holder: &str) -> Result<String> {
        self.runtime.make_lock(name, holder).await
    }

    async fn remove_lock(&self, name: &str) -> Result<()> {
        self.runtime.remove_lock(name).await
    }
}
