//! Removes System V shared memory that no process has attached, since no kill would free it. On Linux the
//! setting `kernel.shm_rmid_forced` does this, and gVisor ignores that.

use std::ptr::null_mut;

use crate::user;

#[derive(Default)]
pub(super) struct Segments {
    /// The ids of the segments that were attached when they were last looked at.
    attached: Vec<i32>,
    first_unseen: i32,
}

impl Segments {
    /// Returns whether it removed any.
    pub(super) fn remove_unattached(&mut self) -> bool {
        user::act_as(user::own());
        // gVisor cannot list segments, but it numbers them in order, so a new one shows the highest id.
        // SAFETY: this takes plain integers.
        let newest = unsafe { libc::shmget(libc::IPC_PRIVATE, 1, 0o600) };
        remove(newest);
        let mut removed_any = false;
        self.attached.extend(self.first_unseen..newest);
        self.first_unseen = self.first_unseen.max(newest + 1);
        self.attached.retain(|&id| match attachments(id) {
            None => false,
            Some(0) => {
                removed_any |= remove(id);
                false
            }
            Some(_) => true,
        });
        user::act_as_root();
        removed_any
    }
}

fn attachments(id: i32) -> Option<u64> {
    // SAFETY: zeros are a valid `shmid_ds`, and the call writes only to that.
    unsafe {
        let mut state: libc::shmid_ds = std::mem::zeroed();
        (libc::shmctl(id, libc::IPC_STAT, &mut state) == 0).then_some(state.shm_nattch)
    }
}

fn remove(id: i32) -> bool {
    // SAFETY: a removal does not use the pointer.
    unsafe { libc::shmctl(id, libc::IPC_RMID, null_mut()) == 0 }
}
