//! PID 1: prepares the sandbox, accepts links, reaps orphans, and shuts down.

use std::{
    fs::{self, Permissions},
    io,
    os::unix::fs::{MetadataExt, PermissionsExt, chown},
    path::Path,
    sync::Arc,
    time::Duration,
};

use berth_proto::sandbox::{DURABLE_FOLDERS, GuestSettings, PRIVATE_FOLDER, RUN_FOLDER, TRUST_FOLDER};
use futures_util::future::OptionFuture;
use rustix::{
    fs::Mode,
    process::{self, Resource, WaitOptions},
};
use tokio::{
    net::UnixListener,
    signal::unix::{SignalKind, signal},
    sync::watch,
    task::JoinSet,
    time::{sleep, timeout},
};

use crate::{
    api::{Api, Tunnels},
    budget::Budget,
    counters::Counters,
    disk::DiskWatch,
    ledger::Ledger,
    link,
    process::Processes,
    user::{self, UserThreads},
};

/// How long a stop waits for commands to die, and then for their results to be sent.
const SHUTDOWN_STEP: Duration = Duration::from_millis(500);

pub(crate) fn main(settings: GuestSettings) -> io::Result<()> {
    if !process::getpid().is_init() {
        return Err(io::Error::other("`init` must be PID 1 of a container"));
    }
    tune_allocator();
    rustix::thread::set_thread_groups(&[])?;
    process::umask(Mode::from_raw_mode(0o022));
    let mut open_files = process::getrlimit(Resource::Nofile);
    open_files.current = open_files.maximum;
    process::setrlimit(Resource::Nofile, open_files)?;
    user::set_id(settings.user());
    prepare_folders(settings.user())?;

    // Every long-lived thread is started now, since none can be started once the process limit is reached.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let ledger = Arc::new(Ledger::open(&Path::new(PRIVATE_FOLDER).join("ledger"))?);
        let threads = UserThreads::start()?;
        if settings.in_pod {
            ledger.keep_synced(Path::new(PRIVATE_FOLDER))?;
        } else {
            ledger.sync_in_background(threads.clone())?;
        }
        let disk = DiskWatch::start(&settings)?;
        let counters = Counters::start(&settings)?;
        let processes = Processes::start(&settings, ledger.clone(), threads.clone(), disk.clone(), counters);
        let budget = Budget::new(settings.memory_bytes);
        let tunnels = Tunnels::listen(budget.connections.clone()).await?;
        serve(Api::new(processes, ledger, threads, disk, tunnels, budget), settings.exit_unlinked).await
    })
}

/// The guest's memory counts against the sandbox's limit, so freed buffers must go back to the
/// kernel. By default glibc keeps a heap for each thread, and more the larger the buffers it sees.
fn tune_allocator() {
    #[cfg(target_env = "gnu")]
    // SAFETY: these calls only set allocator parameters, and no other thread exists yet.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 1 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 1 << 20);
    }
}

fn prepare_folders(user: u32) -> io::Result<()> {
    // Kubernetes makes its volumes writable by all.
    for (folder, mode) in [(PRIVATE_FOLDER, 0o700), (RUN_FOLDER, 0o700), (TRUST_FOLDER, 0o755)] {
        fs::set_permissions(folder, Permissions::from_mode(mode))?;
    }
    for (_, folder) in DURABLE_FOLDERS {
        if fs::metadata(folder)?.uid() != user {
            // Only a new folder is still root's, and it has whatever mode its volume has.
            let _ = fs::set_permissions(folder, Permissions::from_mode(0o755));
            chown(folder, Some(user), Some(user))?;
        }
    }
    Ok(())
}

async fn serve(api: Api, exit_unlinked: Option<Duration>) -> io::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut child_ended = signal(SignalKind::child())?;
    let listener = link::listen()?;
    let direct = link::listen_directly();
    let closing = watch::Sender::new(false);
    let mut links = JoinSet::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => if let Ok((relay, _)) = accepted {
                links.spawn(link::serve_relay(relay, api.clone(), closing.subscribe()));
            },
            Some(accepted) = OptionFuture::from(direct.as_ref().map(UnixListener::accept)) => if let Ok((stream, _)) = accepted {
                links.spawn(link::serve(stream, api.clone(), closing.subscribe()));
            },
            Some(_) = links.join_next() => {}
            _ = child_ended.recv() => while let Ok(Some(_)) = process::wait(WaitOptions::NOHANG) {},
            () = sleep(exit_unlinked.unwrap_or_default()), if exit_unlinked.is_some() && links.is_empty() => break,
            _ = terminate.recv() => break,
        }
    }
    // Whatever is left after these waits dies with PID 1, and the ledger reports it as lost.
    let _ = timeout(SHUTDOWN_STEP, api.processes.shut_down()).await;
    closing.send_replace(true);
    let _ = timeout(SHUTDOWN_STEP, async { while links.join_next().await.is_some() {} }).await;
    if let Err(cause) = api.processes.save_unread_output() {
        eprintln!("berth-guest: cannot save the output that is unread: {cause}");
    }
    Ok(())
}
