//! One user, who works at random and remembers what the service has acknowledged.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use berth_client::{Client, Command, End, ErrorKind, Result, Sandbox};

use super::{Notes, persist};
use crate::support::Seeded;

/// Every command looks for this file, so an empty workspace is noticed at once.
const MARKER: &str = "marker";
const NO_MARKER: i32 = 9;

/// What a workspace must hold.
#[derive(Clone, Default)]
struct Contents {
    files: BTreeMap<String, String>,
    /// Each of these commands appended its id to the file `tally`.
    tally: BTreeSet<String>,
}

pub(super) struct User<'a> {
    client: Client,
    key: String,
    random: Seeded,
    notes: &'a Notes,
    sandbox: Option<Sandbox>,
    contents: Contents,
    /// The id of the latest snapshot, and what it holds.
    saved: Option<(String, Contents)>,
    last_command: Option<(String, Command)>,
    /// Every command that was acknowledged.
    pub(super) ids: BTreeSet<String>,
    pub(super) writes: usize,
    pub(super) restores: usize,
    pub(super) forks: usize,
    /// The unit that the sandbox was last seen to have.
    unit: String,
}

impl<'a> User<'a> {
    pub(super) fn new(client: &Client, key: &str, random: Seeded, notes: &'a Notes) -> Self {
        Self {
            client: client.clone(),
            key: key.into(),
            random,
            notes,
            sandbox: None,
            contents: Contents::default(),
            saved: None,
            last_command: None,
            ids: BTreeSet::new(),
            writes: 0,
            restores: 0,
            forks: 0,
            unit: String::new(),
        }
    }

    pub(super) async fn work(&mut self) -> Result<()> {
        while !self.notes.is_over.get() {
            let result = self.step().await;
            self.recover_from(result).await?;
            self.note_unit().await?;
            let pause = self.random.below(60).pow(2) as u64 / 5;
            tokio::time::sleep(Duration::from_millis(pause)).await;
        }
        Ok(())
    }

    pub(super) async fn finish(&mut self) -> Result<()> {
        let Some(sandbox) = self.sandbox.clone() else { return Ok(()) };
        let result = self.verify(&sandbox).await;
        self.recover_from(result).await?;
        self.note_unit().await
    }

    async fn step(&mut self) -> Result<()> {
        let Some(sandbox) = self.sandbox.clone() else {
            let sandbox = persist(async || self.client.sandbox(&self.key).await).await?;
            self.sandbox = Some(sandbox.clone());
            assert_eq!(persist(async || sandbox.ls("").await).await?.items.len(), 0, "it began with files");
            return self.write(&sandbox, MARKER.into()).await;
        };
        let name = format!("n{:x}", self.random.next());
        match self.random.below(40) {
            0 => self.destroy(&sandbox).await,
            1 | 2 => self.save_and_restore(&sandbox).await,
            3 => persist(async || sandbox.stop().await).await,
            4 => self.fork(&sandbox).await,
            5 => self.store_and_collect().await,
            6..20 => self.write(&sandbox, name).await,
            _ => self.run(&sandbox, name).await,
        }
    }

    async fn write(&mut self, sandbox: &Sandbox, name: String) -> Result<()> {
        let content = self.random.next().to_string().repeat(1 + self.random.below(2000));
        persist(async || sandbox.write(&name, content.clone()).await).await?;
        self.contents.files.insert(name, content);
        self.writes += 1;
        Ok(())
    }

    async fn run(&mut self, sandbox: &Sandbox, id: String) -> Result<()> {
        let tenths = self.random.below(4);
        let script = format!("test -f {MARKER} || exit {NO_MARKER}; echo {id} >> tally; sleep 0.{tenths}");
        let command = Command::shell(script).id(&id);
        let end = persist(async || sandbox.run(command.clone()).await).await?.outcome.end;
        assert_ne!(end, End::Exited(NO_MARKER), "{}: the workspace was emptied with no word", self.key);
        // One that is lost may or may not have got as far as its line.
        if end == End::Exited(0) {
            self.contents.tally.insert(id.clone());
            self.ids.insert(id.clone());
            self.last_command = Some((id, command));
        }
        Ok(())
    }

    async fn save_and_restore(&mut self, sandbox: &Sandbox) -> Result<()> {
        let id = persist(async || sandbox.snapshot("").await).await?.id;
        self.saved = Some((id.clone(), self.contents.clone()));
        let unit = unit_of(sandbox).await?;
        persist(async || sandbox.restore(&id).await).await?;
        self.notes.given_up.borrow_mut().insert(unit);
        self.restores += 1;
        Ok(())
    }

    async fn fork(&mut self, sandbox: &Sandbox) -> Result<()> {
        let key = format!("{}-fork", self.key);
        let copy = persist(async || match sandbox.fork(&key).await {
            // An earlier attempt made it, and its answer was lost.
            Err(error) if error.kind() == ErrorKind::SandboxExists => self.client.get(&key).await,
            forked => forked,
        })
        .await?;
        self.verify(&copy).await?;
        self.forks += 1;
        persist(async || copy.destroy().await).await
    }

    /// Stores the latest snapshot again as chunks, which all of the tenant's users share, and deletes that copy.
    async fn store_and_collect(&mut self) -> Result<()> {
        let Some((id, _)) = &self.saved else { return Ok(()) };
        let export = async |id: &str| {
            let (mut export, mut tar) = (self.client.export_snapshot(id).await?, Vec::new());
            while let Some(data) = export.chunk().await? {
                tar.extend(data);
            }
            Ok(tar)
        };
        let tar = persist(async || export(id).await).await?;
        let copy = persist(async || self.client.import_snapshot(&self.key, "", &tar[..]).await).await?.id;
        assert!(persist(async || export(&copy).await).await? == tar, "{}: a snapshot has changed", self.key);
        match persist(async || self.client.delete_snapshot(&copy).await).await {
            Err(error) if error.kind() == ErrorKind::SnapshotNotFound => Ok(()),
            deleted => deleted,
        }
    }

    /// A wake may move the files to a warm container's unit. They are checked there as anywhere else.
    async fn note_unit(&mut self) -> Result<()> {
        let Some(sandbox) = &self.sandbox else { return Ok(()) };
        let unit = unit_of(sandbox).await?;
        self.notes.held.borrow_mut().insert(unit.clone());
        if unit != self.unit {
            self.notes.given_up.borrow_mut().insert(std::mem::replace(&mut self.unit, unit));
        }
        Ok(())
    }

    async fn destroy(&mut self, sandbox: &Sandbox) -> Result<()> {
        self.verify(sandbox).await?;
        let unit = unit_of(sandbox).await?;
        persist(async || sandbox.destroy().await).await?;
        self.notes.given_up.borrow_mut().insert(unit);
        (self.sandbox, self.last_command, self.contents) = (None, None, Contents::default());
        Ok(())
    }

    /// The new storage can be lost too, so this goes on until a recovery holds.
    async fn recover_from(&mut self, mut result: Result<()>) -> Result<()> {
        while result.as_ref().is_err_and(|error| error.kind() == ErrorKind::StorageLost) {
            result = self.recover(&self.sandbox.clone().unwrap()).await;
        }
        result
    }

    async fn recover(&mut self, sandbox: &Sandbox) -> Result<()> {
        let unit = unit_of(sandbox).await?;
        assert!(self.notes.aimed_at.borrow().contains(&unit), "{}: a loss was made up", self.key);
        self.notes.reported.borrow_mut().insert(unit);
        if let Some((id, contents)) = self.saved.clone().filter(|_| self.random.below(3) > 0) {
            persist(async || sandbox.restore(&id).await).await?;
            self.contents = contents;
        } else {
            persist(async || sandbox.reset().await).await?;
            self.contents = Contents::default();
            self.write(sandbox, MARKER.into()).await?;
        }
        if let Some((id, command)) = &self.last_command {
            persist(async || sandbox.run(command.clone()).await).await?;
            let ran = read(sandbox, "tally").await?.contains(id);
            assert_eq!(ran, self.contents.tally.contains(id), "{}: an id ran again after a loss", self.key);
        }
        self.verify(sandbox).await
    }

    async fn verify(&self, sandbox: &Sandbox) -> Result<()> {
        for (name, content) in &self.contents.files {
            assert!(read(sandbox, name).await? == *content, "{}: the write of {name} was lost", self.key);
        }
        let tally = read(sandbox, "tally").await?;
        let ran: BTreeSet<String> = tally.lines().map(String::from).collect();
        assert_eq!(ran.len(), tally.lines().count(), "{}: a command ran twice", self.key);
        assert!(ran.is_superset(&self.contents.tally), "{}: a command's write was lost", self.key);
        Ok(())
    }
}

async fn unit_of(sandbox: &Sandbox) -> Result<String> {
    Ok(persist(async || sandbox.info().await).await?.unit)
}

/// A missing file reads as empty.
async fn read(sandbox: &Sandbox, name: &str) -> Result<String> {
    match persist(async || sandbox.download(name).await?.bytes().await).await {
        Ok(bytes) => Ok(String::from_utf8(bytes).unwrap()),
        Err(error) if error.kind() == ErrorKind::FileNotFound => Ok(String::new()),
        Err(error) => Err(error),
    }
}
