//! Starts a unit's container. What is durable is in the unit's storage, so the container can be replaced.

use std::sync::atomic::Ordering;

use berth_proto::{
    sandbox::{GuestSettings, RootFiles},
    v1::{DiskLimit, Isolation},
};
use tracing::info;

use super::{
    DockerRuntime,
    container::{self, Plan},
    state_of_container,
    storage::{self, Storage},
};
use crate::{
    config::Template,
    runtime::{GuestState, Result, Runtime},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Launch {
    New,
    /// The unit's storage must be there, and its container is replaced if that is out of date.
    Resume,
    /// The unit's template is not known, so as little as possible is changed.
    Revive,
}

impl DockerRuntime {
    pub(super) async fn launch(&self, unit: &str, template: &Template, kind: Launch) -> Result<DiskLimit> {
        let name = container::name(unit);
        self.engine.host.check_runtime(template)?;
        self.check_volumes(template)?;
        let is_gvisor = self.engine.host.isolation(template) == Isolation::Gvisor;
        self.may_have_gvisor.fetch_or(is_gvisor, Ordering::Relaxed);
        self.oom_watch.get().inspect(|watch| watch.forget(unit));
        let existing = self.inspect(unit).await?;
        if existing.as_ref().is_some_and(|existing| state_of_container(existing) != GuestState::Stopped) {
            self.stop(unit).await?;
        }
        let image = self.image_for(unit, template, existing.as_ref()).await?;
        // These values hold the loop device and the mounts until the container has them.
        let storage = self.prepare_storage(unit, template, kind).await?;
        let settings = self.settings_for(template, &image, &storage);
        let mounted = match &storage {
            Storage::Disk(disk) => {
                Some((self.mount_disk(disk, template, &image, kind).await?, self.show_host_disk(disk).await?))
            }
            Storage::Volumes => None,
        };
        let system_files =
            if self.throwaway { Vec::new() } else { self.deliver_guest(&image, template).await? };

        let mut wanted = self.describe(Plan {
            unit,
            template,
            image: &image,
            storage: &storage,
            settings: &settings,
            system_files,
        });
        match kind {
            Launch::New => storage::seed_from_image(&mut wanted, &settings),
            Launch::Resume | Launch::Revive => storage::label_substitutes(&mut wanted),
        }
        let can_reuse = existing.as_ref().is_some_and(|existing| {
            // A container whose root is on its disk holds nothing, and cannot start without its template.
            (kind == Launch::Revive && !container::has_root_on_disk(existing))
                || container::is_current(existing, &wanted)
        });
        if !can_reuse {
            if existing.is_some() {
                info!(unit, "replacing an outdated container");
                self.engine.remove_container(&name).await?;
            }
            self.remove_image_volumes(unit).await?;
            self.engine.create_container(&name, wanted).await.map_err(self.blame_volume(template))?;
        }
        if self.throwaway {
            self.copy_guest_into(&name, container::THROWAWAY_FOLDER).await?;
        } else if kind == Launch::Resume {
            // The storage is checked again, because until a container held the volumes they could still
            // be removed.
            self.find_storage(unit).await?;
        }
        let started = self.engine.api.start_container(&name, None).await;
        started.map_err(self.engine.failed("start the container")).map_err(self.blame_volume(template))?;
        drop(mounted);
        if self.hard_disks.is_ok() && self.engine.host.isolation(template) == Isolation::Container {
            self.finish_mounts(unit, settings).await?;
        }
        Ok(storage.limit())
    }

    fn settings_for(
        &self,
        template: &Template,
        image: &super::engine::Image,
        storage: &Storage,
    ) -> GuestSettings {
        let chosen = Some(image).filter(|_| template.has_chosen_image());
        let image_workdir = chosen.map(|image| image.workdir.clone()).filter(|folder| folder.len() > 1);
        GuestSettings {
            hard_disk: storage.limit() == DiskLimit::Hard,
            root_files: match storage {
                _ if template.kept.is_none() || self.throwaway => RootFiles::Nowhere,
                Storage::Disk(_) => RootFiles::OnDisk,
                Storage::Volumes => RootFiles::Saved,
            },
            image_user: chosen.map(|image| image.user.clone()),
            workdir: template.workdir.clone().or(image_workdir),
            exit_unlinked: self.throwaway.then_some(container::THROWAWAY_GRACE),
            ..crate::runtime::guest_settings(template)
        }
    }
}
