//! What `berth` does inside the pods that the service makes.

use std::{
    fs::File,
    io::{self, Write},
    net::{Ipv4Addr, Ipv6Addr, TcpListener, TcpStream},
    os::unix::fs::OpenOptionsExt,
    time::Duration,
};

use berth_proto::sandbox::{GUEST_FOLDER, GUEST_PROGRAM, PROXY_PORT};

use crate::runtime::{GUEST, online_cores};

/// The file beside the guest that lists the sandbox's cores.
pub(super) const CORES_FILE: &str = "online";
pub(super) const LISTEN_FOR: Duration = Duration::from_mins(5);
pub(super) const REACHED: &str = "reached";
pub(super) const BLOCKED: &str = "blocked";
/// This is long enough for one lost packet to be sent again.
const REACH_TIMEOUT: Duration = Duration::from_millis(2500);

/// Does what `args` name: `install CORES MEMORY`, `listen` or `reach ADDRESS`.
pub fn run_in_pod(args: &[String]) -> io::Result<()> {
    match Vec::from_iter(args.iter().map(String::as_str))[..] {
        ["install", cores, memory] => {
            let cores = cores.parse().map_err(io::Error::other)?;
            std::fs::write(format!("{GUEST_FOLDER}/{CORES_FILE}"), online_cores(cores))?;
            berth_system::machine::write_replacements(memory.parse().map_err(io::Error::other)?, cores)?;
            File::options().write(true).create_new(true).mode(0o555).open(GUEST_PROGRAM)?.write_all(GUEST)
        }
        ["listen"] => {
            let listener = TcpListener::bind((Ipv6Addr::UNSPECIFIED, PROXY_PORT))
                .or_else(|_| TcpListener::bind((Ipv4Addr::UNSPECIFIED, PROXY_PORT)))?;
            listener.incoming().for_each(drop);
            Ok(())
        }
        ["reach", address] => {
            let address = address.parse().map_err(io::Error::other)?;
            let is_open = TcpStream::connect_timeout(&address, REACH_TIMEOUT).is_ok();
            writeln!(io::stdout(), "{}", if is_open { REACHED } else { BLOCKED })
        }
        _ => Err(io::Error::other("this command is run by the Berth service")),
    }
}
