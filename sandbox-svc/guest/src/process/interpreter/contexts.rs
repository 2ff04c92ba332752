//! The sandbox's contexts. Their list outlives a stop, so that the next cell can say that its variables have gone.

use std::{
    fs::{self, File},
    io::BufReader,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
    time::Instant,
};

use berth_proto::{
    error,
    limits::CONTEXTS,
    sandbox::{DEFAULT_CONTEXT, PRIVATE_FOLDER},
    v1::{self, Reason},
};
use tonic::Status;

use super::kernel::Kernel;
use crate::{
    api::paths::{failed, resolve},
    frames, lock,
    process::{Processes, handle::Cause},
    user,
};

/// A sandbox keeps one kernel for each so many bytes of its memory, and at least [`FEWEST_KERNELS`].
const BYTES_PER_KERNEL: u64 = 128 << 20;
const FEWEST_KERNELS: u64 = 4;

/// The file's name carries the version of its format.
fn path() -> PathBuf {
    Path::new(PRIVATE_FOLDER).join("contexts.v1")
}

pub(super) struct Context {
    pub(super) name: String,
    pub(super) working_dir: String,
    pub(super) user: String,
    /// A cell holds this while it runs. The lock is fair, so cells run in the order of their arrival.
    pub(super) turn: tokio::sync::Mutex<()>,
    pub(super) state: Mutex<State>,
}

pub(super) struct State {
    pub(super) kernel: Option<Arc<Kernel>>,
    /// Whether a cell has run since the last restart, so that the kernel's end is a loss.
    pub(super) has_variables: bool,
    /// Whether the kernel was ended to make room for another.
    pub(super) was_evicted: bool,
    pub(super) used_at: Instant,
}

impl Context {
    fn new(described: v1::Context) -> Arc<Self> {
        let v1::Context { name, working_dir, user, running } = described;
        let state =
            State { kernel: None, has_variables: running, was_evicted: false, used_at: Instant::now() };
        Arc::new(Self { name, working_dir, user, turn: Default::default(), state: Mutex::new(state) })
    }

    pub(super) fn live_kernel(&self) -> Option<Arc<Kernel>> {
        lock(&self.state).kernel.clone().filter(|kernel| kernel.is_alive())
    }

    fn describe(&self) -> v1::Context {
        let (name, working_dir, user) = (self.name.clone(), self.working_dir.clone(), self.user.clone());
        v1::Context { name, working_dir, user, running: self.live_kernel().is_some() }
    }

    fn is_idle(&self) -> bool {
        self.turn.try_lock().is_ok()
    }

    async fn restart(&self) {
        let kernel = {
            let mut state = lock(&self.state);
            state.has_variables = false;
            state.kernel.take()
        };
        if let Some(kernel) = kernel {
            let _ = kernel.process.cancel().await;
        }
    }
}

fn read(path: &Path) -> Vec<Arc<Context>> {
    let Ok(mut file) = File::open(path).map(BufReader::new) else { return Vec::new() };
    std::iter::from_fn(|| frames::read(&mut file).ok()).take(CONTEXTS).map(Context::new).collect()
}

/// The contexts, oldest first.
pub(in crate::process) struct Contexts(Mutex<Vec<Arc<Context>>>);

impl Contexts {
    pub(in crate::process) fn load() -> Self {
        Self(Mutex::new(read(&path())))
    }

    /// A failure is ignored, since a cell must still run on a full disk.
    pub(super) fn save(&self) {
        let encode = |context: &Arc<Context>| {
            let has_variables = lock(&context.state).has_variables;
            frames::encode(&v1::Context { running: has_variables, ..context.describe() })
        };
        let content: Vec<u8> = lock(&self.0).iter().flat_map(encode).collect();
        let draft = path().with_extension("new");
        let _ = fs::write(&draft, content).and_then(|()| fs::rename(&draft, path()));
    }

    fn find(&self, name: &str) -> Option<Arc<Context>> {
        let name = if name.is_empty() { DEFAULT_CONTEXT } else { name };
        lock(&self.0).iter().find(|context| context.name == name).cloned()
    }

    /// Finds a context, or makes it. An empty `working_dir` or `user` accepts whatever an existing one has.
    pub(super) fn find_or_make(
        &self,
        name: &str,
        working_dir: &str,
        user: &str,
    ) -> Result<Arc<Context>, Status> {
        let account = user::named(user)?;
        let folder = resolve(working_dir, &account)?;
        let (own_user, own_folder) = (account.name.clone(), folder.to_string_lossy().into_owned());
        if let Some(found) = self.find(name) {
            let has_other_folder = !working_dir.is_empty() && found.working_dir != own_folder;
            if has_other_folder || (!user.is_empty() && found.user != own_user) {
                let message = format!(
                    "context {:?} runs as {:?} in {:?}; use another context, or delete this one first",
                    found.name, found.user, found.working_dir
                );
                return Err(error(Reason::InvalidArgument, message));
            }
            return Ok(found);
        }
        if !working_dir.is_empty() {
            fs::read_dir(&folder).map_err(|cause| failed(berth_files::Error::io(cause, &folder)))?;
        }
        self.make_room()?;
        let name = if name.is_empty() { DEFAULT_CONTEXT } else { name }.into();
        let context =
            Context::new(v1::Context { name, working_dir: own_folder, user: own_user, running: false });
        lock(&self.0).push(context.clone());
        self.save();
        Ok(context)
    }

    /// At the limit, this forgets the oldest context that has no kernel.
    fn make_room(&self) -> Result<(), Status> {
        let mut all = lock(&self.0);
        if all.len() >= CONTEXTS {
            let unused = all.iter().position(|context| context.is_idle() && context.live_kernel().is_none());
            let message = format!("the sandbox has {CONTEXTS} contexts in use; delete some");
            all.remove(unused.ok_or_else(|| error(Reason::SandboxBusy, message))?);
        }
        Ok(())
    }

    /// Ends the kernel that has been idle for longest, if the sandbox has no room for one more. Otherwise forgotten
    /// contexts would pile up until the memory limit killed one that is in use.
    pub(super) fn make_room_for_kernel(&self, memory_bytes: u64) {
        let mut live: Vec<_> = lock(&self.0).clone();
        live.retain(|context| context.live_kernel().is_some());
        if (live.len() as u64) < (memory_bytes / BYTES_PER_KERNEL).max(FEWEST_KERNELS) {
            return;
        }
        let idle = live.iter().filter(|context| context.is_idle());
        if let Some(oldest) = idle.min_by_key(|context| lock(&context.state).used_at) {
            let mut state = lock(&oldest.state);
            state.was_evicted = true;
            state.kernel.take().inspect(|kernel| kernel.process.kill(Cause::Cancel));
        }
    }
}

impl Processes {
    pub(crate) fn create_context(&self, wanted: &v1::Context) -> Result<v1::Context, Status> {
        Ok(self.contexts.find_or_make(&wanted.name, &wanted.working_dir, &wanted.user)?.describe())
    }

    /// Takes over the contexts of the storage that a restore has replaced, so that their next cells are told of it.
    pub(crate) fn recall_contexts(&self, contexts: Vec<v1::Context>) {
        for context in contexts.into_iter().take(CONTEXTS) {
            if self.contexts.find(&context.name).is_none() {
                lock(&self.contexts.0).push(Context::new(v1::Context { running: true, ..context }));
            }
        }
        self.contexts.save();
    }

    pub(crate) fn list_contexts(&self) -> Vec<v1::Context> {
        lock(&self.contexts.0).iter().map(|context| context.describe()).collect()
    }

    /// Ends a context's kernel, and with `forget` removes the context too. Returns whether it existed.
    pub(crate) async fn end_context(&self, name: &str, forget: bool) -> bool {
        let Some(context) = self.contexts.find(name) else { return false };
        if forget {
            lock(&self.contexts.0).retain(|other| !Arc::ptr_eq(other, &context));
        }
        context.restart().await;
        self.contexts.save();
        true
    }

    /// Whether the context has not been deleted.
    pub(super) fn has_context(&self, context: &Arc<Context>) -> bool {
        lock(&self.contexts.0).iter().any(|other| Arc::ptr_eq(other, context))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fixture_opens() {
        let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/fixtures/0.4.0/contexts.v1");
        let contexts = read(Path::new(fixture));
        let found =
            contexts.iter().map(|each| (&*each.name, &*each.working_dir, lock(&each.state).has_variables));
        assert_eq!(Vec::from_iter(found), [("default", "/workspace", true), ("unused", "/tmp", false)]);
    }
}
