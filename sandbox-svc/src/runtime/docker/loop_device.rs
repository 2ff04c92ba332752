//! Loop devices that detach themselves, and never two for one image.

use std::{
    ffi::{OsStr, OsString},
    fs::{self, File, OpenOptions, TryLockError},
    io,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::Path,
    thread::sleep,
    time::{Duration, Instant},
};

use linux_raw_sys::loop_device::{
    LO_FLAGS_AUTOCLEAR, LO_FLAGS_DIRECT_IO, LOOP_CONFIGURE, LOOP_CTL_GET_FREE, LOOP_GET_STATUS64,
    LOOP_SET_CAPACITY, loop_config, loop_info64,
};

const CONTROL: &str = "/dev/loop-control";
/// How long the device of a container that has just stopped may take to go.
const DETACH_TIME: Duration = Duration::from_secs(2);
const TIMEOUT: Duration = Duration::from_secs(60);

pub(super) fn check() -> io::Result<()> {
    let host = rustix::system::uname();
    let release = host.release().to_string_lossy();
    let version: Vec<u32> = release.split(['.', '-']).take(2).map_while(|part| part.parse().ok()).collect();
    if version < vec![5, 8] {
        return Err(io::Error::other(format!("this is {release}")));
    }
    open(CONTROL).map(drop)
}

/// Attaches the image to a device, and returns the device, open. `prepare` runs first, unless the image
/// is attached already.
///
/// A device keeps the open file that it was given, and so that file's lock. Two devices would let
/// two mounts write one image.
pub(super) fn attach(path: &Path, prepare: impl FnOnce(&File) -> io::Result<()>) -> io::Result<File> {
    attach_after(DETACH_TIME, path, prepare)
}

/// Works like [`attach`], and does not wait for a device that the image has to go.
pub(super) fn share(path: &Path) -> io::Result<File> {
    attach_after(Duration::ZERO, path, |_| Ok(()))
}

fn attach_after(
    wait: Duration,
    path: &Path,
    prepare: impl FnOnce(&File) -> io::Result<()>,
) -> io::Result<File> {
    let image = open(path)?;
    let began = Instant::now();
    loop {
        match image.try_lock() {
            Ok(()) => return prepare(&image).and_then(|()| attach_new(&image)),
            Err(TryLockError::Error(cause)) => return Err(cause),
            Err(TryLockError::WouldBlock) if began.elapsed() > TIMEOUT => {
                return Err(io::Error::other(format!("another program holds {}", path.display())));
            }
            Err(TryLockError::WouldBlock) => {}
        }
        if began.elapsed() >= wait
            && let Some(device) = find(path)
        {
            return Ok(device);
        }
        sleep(Duration::from_millis(10));
    }
}

/// Opens and locks the image. It fails if the image stays attached to a device.
pub(super) fn lock_detached(path: &Path) -> io::Result<File> {
    let image = open(path)?;
    let began = Instant::now();
    loop {
        match image.try_lock() {
            Err(TryLockError::WouldBlock) if began.elapsed() < DETACH_TIME => {
                sleep(Duration::from_millis(10))
            }
            locked => return Ok(locked.map(|()| image)?),
        }
    }
}

/// Attaches an image that has no device.
pub(super) fn attach_new(image: &File) -> io::Result<File> {
    // SAFETY: the structure is plain integers, for which zero is valid.
    let mut config: loop_config = unsafe { std::mem::zeroed() };
    config.fd = image.as_raw_fd() as u32;
    config.block_size = 4096;
    // Without direct I/O the host would cache each block twice. The kernel drops it where it cannot work.
    config.info.lo_flags = LO_FLAGS_AUTOCLEAR as u32 | LO_FLAGS_DIRECT_IO as u32;
    let control = open(CONTROL)?;
    let began = Instant::now();
    loop {
        // SAFETY: this request takes no argument.
        let number = checked(unsafe { libc::ioctl(control.as_raw_fd(), LOOP_CTL_GET_FREE as _) })?;
        let configured = open(format!("/dev/loop{number}")).and_then(|device| {
            // SAFETY: the kernel only reads `config`, which outlives the call.
            checked(unsafe { libc::ioctl(device.as_raw_fd(), LOOP_CONFIGURE as _, &raw const config) })
                .map(|_| device)
        });
        match configured {
            // Another process took the device first, or is letting go of it.
            Err(cause)
                if matches!(cause.raw_os_error(), Some(libc::EBUSY | libc::ENXIO))
                    && began.elapsed() < TIMEOUT =>
            {
                sleep(Duration::from_millis(1))
            }
            configured => return configured,
        }
    }
}

/// Has the device take the size that its image has now.
pub(super) fn update_size(device: &File) -> io::Result<()> {
    // SAFETY: this request takes no argument.
    checked(unsafe { libc::ioctl(device.as_raw_fd(), LOOP_SET_CAPACITY as _) }).map(drop)
}

/// Returns how many sectors have been written to the device, and how many have been discarded.
pub(super) fn changed_sectors(device: &File) -> io::Result<(u64, u64)> {
    let number = device.metadata()?.rdev();
    let (major, minor) = (rustix::fs::major(number), rustix::fs::minor(number));
    let text = fs::read_to_string(format!("/sys/dev/block/{major}:{minor}/stat"))?;
    let counter = |index| text.split_whitespace().nth(index)?.parse::<u64>().ok();
    // The operator can turn the counters off.
    let is_counting =
        fs::read_to_string(format!("/sys/dev/block/{major}:{minor}/queue/iostats"))?.trim() == "1";
    counter(6).zip(counter(13)).filter(|_| is_counting).ok_or_else(|| io::ErrorKind::Unsupported.into())
}

/// Lists the name of each device that is attached, with the file name of its image.
pub(super) fn attached() -> impl Iterator<Item = (OsString, OsString)> {
    fs::read_dir("/sys/block").into_iter().flatten().flatten().filter_map(|block| {
        let backing = fs::read_to_string(block.path().join("loop/backing_file")).ok()?;
        Some((block.file_name(), Path::new(backing.trim_end()).file_name()?.into()))
    })
}

/// Opens the device that the image is attached to, if there is one.
pub(super) fn find(path: &Path) -> Option<File> {
    attached()
        .filter(|(_, image)| path.file_name() == Some(image))
        .find_map(|(name, _)| open_if_of(&name, path))
}

/// Opens the device with this name if the image is attached to it. That is checked once the device is open, since
/// until then it could be given to another image.
pub(super) fn open_if_of(name: &OsStr, path: &Path) -> Option<File> {
    let image = path.metadata().ok()?;
    let device = open(Path::new("/dev").join(name)).ok()?;
    // SAFETY: the structure is plain integers, and the kernel writes no more than its size.
    let info = unsafe {
        let mut info: loop_info64 = std::mem::zeroed();
        checked(libc::ioctl(device.as_raw_fd(), LOOP_GET_STATUS64 as _, &raw mut info)).ok()?;
        info
    };
    ((info.lo_device, info.lo_inode) == (image.dev(), image.ino())).then_some(device)
}

fn open(path: impl AsRef<Path>) -> io::Result<File> {
    OpenOptions::new().read(true).write(true).open(path)
}

pub(super) fn checked(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
