//! A runtime that keeps its units in memory, and fails or hangs where a test says so.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use berth_proto::v1::{DiskLimit, Isolation, ProcessLimit};
use tokio_util::sync::CancellationToken;

use super::fake_guest::{self, Guest};
use crate::{
    Finding, clock,
    config::Template,
    domain::KeptImage,
    lock,
    runtime::{GuestState, Inventory, Result, Runtime, RuntimeError, Stream},
};

#[derive(Default)]
pub(super) struct FakeRuntime {
    units: Mutex<BTreeMap<String, Unit>>,
    faults: Mutex<HashMap<&'static str, Fault>>,
}

struct Unit {
    state: GuestState,
    guest: Arc<Mutex<Guest>>,
    /// Cancelling this cuts the guest's connections.
    stopped: CancellationToken,
}

#[derive(Clone, Copy)]
pub(super) enum Fault {
    /// The call fails and has no effect.
    Refuse,
    /// The call has its effect and never returns, as if the service had been killed during it.
    Hang,
}

impl FakeRuntime {
    /// Makes the next call of this method go wrong.
    pub(super) fn inject(&self, method: &'static str, fault: Fault) {
        lock(&self.faults).insert(method, fault);
    }

    pub(super) fn has_pending_fault(&self) -> bool {
        !lock(&self.faults).is_empty()
    }

    pub(super) fn units(&self) -> Vec<String> {
        lock(&self.units).keys().cloned().collect()
    }

    pub(super) fn state_of(&self, unit: &str) -> GuestState {
        lock(&self.units).get(unit).map_or(GuestState::Stopped, |unit| unit.state)
    }

    pub(super) fn guest(&self, unit: &str) -> Arc<Mutex<Guest>> {
        lock(&self.units)[unit].guest.clone()
    }

    pub(super) fn run_command_for(&self, unit: &str, time: Duration) {
        lock(&self.guest(unit)).busy_until = clock::now() + time;
    }

    pub(super) fn kill(&self, unit: &str) {
        if let Some(unit) = lock(&self.units).get_mut(unit) {
            unit.state = GuestState::Stopped;
            std::mem::take(&mut unit.stopped).cancel();
        }
    }

    pub(super) fn remove(&self, unit: &str) {
        self.kill(unit);
        lock(&self.units).remove(unit);
    }

    fn run(&self, unit: &str) {
        let mut units = lock(&self.units);
        let unit = units.entry(unit.into()).or_insert_with(|| Unit {
            state: GuestState::Stopped,
            guest: Arc::new(Mutex::new(Guest::new())),
            stopped: CancellationToken::new(),
        });
        unit.state = GuestState::Running;
        lock(&unit.guest).busy_until = clock::now();
    }

    async fn act(&self, method: &'static str, effect: impl FnOnce()) -> Result<()> {
        let fault = lock(&self.faults).remove(method);
        if let Some(Fault::Refuse) = fault {
            return Err(RuntimeError::Refused(format!("the test refuses {method}")));
        }
        effect();
        if let Some(Fault::Hang) = fault {
            std::future::pending::<()>().await;
        }
        Ok(())
    }
}

#[async_trait]
impl Runtime for FakeRuntime {
    async fn start(&self, unit: &str, _: &Template) -> Result<DiskLimit> {
        self.act("start", || self.run(unit)).await?;
        Ok(DiskLimit::Hard)
    }

    async fn resume(&self, unit: &str, _: &Template) -> Result<DiskLimit> {
        self.check_storage(unit).await?;
        self.act("resume", || self.run(unit)).await?;
        Ok(DiskLimit::Hard)
    }

    async fn revive(&self, unit: &str, _: &Template) -> Result<()> {
        self.act("revive", || self.run(unit)).await
    }

    async fn set_paused(&self, unit: &str, paused: bool) -> Result<()> {
        let state = if paused { GuestState::Paused } else { GuestState::Running };
        self.act("set_paused", || lock(&self.units).get_mut(unit).unwrap().state = state).await
    }

    async fn stop(&self, unit: &str) -> Result<()> {
        self.act("stop", || self.kill(unit)).await
    }

    async fn destroy(&self, unit: &str) -> Result<()> {
        self.act("destroy", || self.remove(unit)).await
    }

    async fn check_storage(&self, unit: &str) -> Result<()> {
        let is_there = lock(&self.units).contains_key(unit);
        if is_there { Ok(()) } else { Err(RuntimeError::Lost("its volume is gone".into())) }
    }

    async fn guest_state(&self, unit: &str) -> Result<GuestState> {
        Ok(self.state_of(unit))
    }

    async fn connect(&self, unit: &str) -> Result<Box<dyn Stream>> {
        match lock(&self.units).get(unit).filter(|unit| unit.state == GuestState::Running) {
            Some(unit) => Ok(Box::new(fake_guest::connect(unit.guest.clone(), unit.stopped.clone()))),
            None => Err(RuntimeError::Refused("the guest does not run".into())),
        }
    }

    async fn survey(&self) -> Result<HashMap<String, GuestState>> {
        Ok(lock(&self.units).iter().map(|(name, unit)| (name.clone(), unit.state)).collect())
    }

    async fn list_storage(&self) -> Result<Inventory> {
        Ok(Inventory { units: self.units().into_iter().collect(), ..Default::default() })
    }

    async fn check(&self, template: &Template) -> Result<String> {
        Ok(template.image.clone())
    }

    async fn keep_image(&self, _: &str, asked: &KeptImage) -> Result<KeptImage> {
        Ok(asked.identified("sha256:0".into(), None))
    }

    async fn recent_log(&self, _: &str) -> String {
        String::new()
    }

    async fn exit_cause(&self, _: &str) -> String {
        "the test killed it".into()
    }

    async fn tidy(&self, _: bool) {}

    fn findings(&self) -> Vec<Finding> {
        Vec::new()
    }

    fn location(&self) -> String {
        "memory".into()
    }

    fn starts_at_once(&self) -> usize {
        4
    }

    fn can_pause(&self) -> bool {
        true
    }

    fn process_limit(&self) -> ProcessLimit {
        ProcessLimit::Own
    }

    fn isolation(&self, _: &Template) -> Isolation {
        Isolation::Container
    }

    fn disk_limit(&self, _: &Template) -> DiskLimit {
        DiskLimit::Hard
    }

    async fn lock_holder(&self, _: &str) -> Result<Option<String>> {
        unreachable!("these tests take no instance lock")
    }

    async fn make_lock(&self, _: &str, _: &str) -> Result<String> {
        unreachable!("these tests take no instance lock")
    }

    async fn remove_lock(&self, _: &str) -> Result<()> {
        unreachable!("these tests take no instance lock")
    }
}
