//! PID 1: prepares the sandbox, accepts links, reaps orphans, and shuts down.

use std::{env, io, os::unix::process::CommandExt, path::Path, process::Command, sync::Arc, time::Duration};

use berth_proto::sandbox::{GUEST_PROGRAM, GuestSettings, LEDGER_FILE, PRIVATE_FOLDER, RootFiles, TMP};
use berth_system::{machine, switch_root::SEEDS};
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
    api::{Api, Parts, Tunnels},
    budget::Budget,
    counters::Counters,
    disk::DiskWatch,
    gvisor,
    ledger::Ledger,
    link, meminfo,
    network::Network,
    process::{PendingNotices, Processes},
    root::{self, ImageChanges, Saver},
    seed, system,
    user::{self, UserThreads},
    workdir,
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
    if !machine::replacement(machine::MEMINFO).exists() {
        machine::write_replacements(settings.memory_bytes, settings.cores)?;
    }
    let (changes, is_first_start) = prepare_system(&settings)?;
    gvisor::describe_machine()?;
    let device = Network::open_device(&settings);
    gvisor::drop_set_up_rights()?;
    let (network, openings) = Network::start(&settings, device)?;

    // Every long-lived thread is started now, since none can be started once the process limit is reached.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let ledger = Arc::new(Ledger::open(&Path::new(PRIVATE_FOLDER).join(LEDGER_FILE))?);
        let threads = UserThreads::start()?;
        if settings.in_pod {
            ledger.keep_synced(Path::new(PRIVATE_FOLDER))?;
        } else {
            ledger.sync_in_background(threads.clone())?;
        }
        let disk = DiskWatch::start(&settings)?;
        let counters = Counters::start(&settings)?;
        let budget = Budget::new(settings.memory_bytes);
        let notices = PendingNotices::default();
        let saved_changes = changes.clone().filter(|_| settings.root_files == RootFiles::Saved);
        let start_saver =
            |changes| Saver::start(changes, is_first_start, budget.link_memory, notices.clone());
        let saver = saved_changes.map(start_saver).transpose()?;
        let processes = Processes::start(
            &settings,
            ledger.clone(),
            threads.clone(),
            disk.clone(),
            counters,
            notices,
            saver.clone(),
        );
        meminfo::keep_current(processes.clone(), settings.memory_bytes)?;
        let tunnels = Tunnels::listen(budget.connections.clone(), network, openings).await?;
        let parts = Parts {
            settings: settings.clone(),
            processes,
            ledger,
            threads,
            disk,
            tunnels,
            budget,
            changes,
            saver,
        };
        serve(Api::new(parts), settings.exit_unlinked).await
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

/// Prepares the root, the user and the folders. It also returns whether this root is new to the guest.
fn prepare_system(settings: &GuestSettings) -> io::Result<(Option<Arc<ImageChanges>>, bool)> {
    let image_workdir = env::current_dir()?;
    env::set_current_dir("/")?;
    root::enter(settings)?;
    if settings.root_files == RootFiles::OnDisk {
        user::use_reserve();
    }
    let is_first_start = root::note_start();
    let changes = ImageChanges::of(settings, is_first_start)?.map(Arc::new);
    let account = system::choose_user(settings);
    user::set(account.clone(), settings.can_be_root());
    if is_first_start {
        system::add_user(&account);
    }
    if is_first_start && settings.root_files == RootFiles::OnDisk {
        system::write_network_files()?;
    }
    if settings.can_be_root() {
        system::add_sudo();
    }
    let has_run = Path::new(PRIVATE_FOLDER).join(LEDGER_FILE).exists();
    system::prepare_folders(&account, has_run && settings.sudo && !settings.root)?;
    if seed::is_due(settings) {
        // Where the root is the container's own, the engine or an init container has made the copies.
        seed::copy(settings, SEEDS, "")?;
        seed::finish(settings, &account)?;
    }
    workdir::choose(settings, image_workdir)?;
    Ok((changes, is_first_start))
}

/// Starts the guest afresh in this process, which closes every link. It returns only if that fails.
fn restart() -> io::Error {
    Command::new(GUEST_PROGRAM).args(env::args_os().skip(1)).current_dir("/").exec()
}

async fn serve(api: Api, exit_unlinked: Option<Duration>) -> io::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut child_ended = signal(SignalKind::child())?;
    let listener = link::listen()?;
    let direct = link::listen_directly();
    let closing = watch::Sender::new(false);
    let mut links = JoinSet::new();
    let is_linked = watch::Sender::new(false);
    tokio::spawn(api.processes.clone().guard_host_disk(is_linked.subscribe()));
    loop {
        is_linked.send_replace(!links.is_empty());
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
            () = api.restart.notified() => return Err(restart()),
        }
    }
    // Whatever is left after these waits dies with PID 1, and the ledger reports it as lost.
    let _ = timeout(SHUTDOWN_STEP, api.processes.shut_down()).await;
    closing.send_replace(true);
    let _ = timeout(SHUTDOWN_STEP, async { while links.join_next().await.is_some() {} }).await;
    if let Err(cause) = api.processes.save_unread_output() {
        eprintln!("berth-guest: cannot save the output that is unread: {cause}");
    }
    if let Some(Err(cause)) = api.saver.as_ref().map(|saver| saver.save(true)) {
        eprintln!("berth-guest: cannot save the changes to the image: {cause}");
    }
    // This gives the room back at once. If it is cut short, the next start finishes it.
    system::empty(TMP);
    Ok(())
}
