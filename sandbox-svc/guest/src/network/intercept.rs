//! Takes over the TCP connections that programs make to other hosts, on Linux.
//!
//! This is no barrier. A call that is passed to the kernel finds no route out, so it does not matter that a
//! program can change the call's address after the guest has read it.

use std::{
    collections::VecDeque,
    fs::{self, File},
    io,
    net::{IpAddr, Ipv6Addr, SocketAddr},
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::{FileExt, MetadataExt},
    },
    pin::pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use berth_proto::guest::LoopbackRule;
use rustix::{
    io::Errno,
    net::{AddressFamily, SocketFlags, SocketType, bind, connect, getsockname, socket_with, sockopt},
    process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open},
};
use tokio::{sync::watch, time::timeout};

use super::{
    INTERCEPTED, loopback,
    outward::{Outward, hand_over},
    seccomp::{Call, Listener},
};
use crate::{lock, user};

/// A call is held this long for the service's answer, so that a refusal can be its result. After that the
/// program goes on as if it were connected, and a refusal resets the connection.
const HOLD: Duration = Duration::from_secs(1);
const REMEMBERED_SOCKETS: usize = 256;

/// A program's TCP socket, as `/proc` shows it.
struct Socket {
    is_ipv6: bool,
    flags: i32,
    inode: u64,
    /// The socket itself. Kubernetes does not grant the capability that it takes to get it.
    copy: Option<OwnedFd>,
}

struct Interceptor {
    listener: Listener,
    outward: Arc<Outward>,
    /// The inodes of the sockets that were connected last. Some programs call `connect` again to see the result.
    connected: Mutex<VecDeque<u64>>,
}

pub(super) async fn serve(
    descriptor: OwnedFd,
    outward: Arc<Outward>,
    rules: watch::Receiver<Vec<LoopbackRule>>,
) -> io::Result<()> {
    let interceptor =
        Arc::new(Interceptor { listener: Listener::new(descriptor)?, outward, connected: Mutex::default() });
    loop {
        let call = interceptor.listener.next().await?;
        let outward_call = as_caller(call, || {
            let address = read_address(call).filter(|&address| leads_out(address, &rules.borrow()))?;
            Some((address, find_socket(call)?))
        });
        match outward_call.filter(|_| interceptor.listener.is_waiting(call)) {
            Some((address, socket)) => {
                drop(tokio::spawn(interceptor.clone().take_over(call, address, socket)))
            }
            None => interceptor.listener.pass(call),
        }
    }
}

/// Runs `look` with rights that let it see into the caller. The guest's own connections are left alone.
fn as_caller<T>(call: Call, look: impl FnOnce() -> Option<T>) -> Option<T> {
    let caller = fs::metadata(format!("/proc/{}", call.thread)).ok().filter(|_| call.thread != 1)?;
    if File::open(format!("/proc/{}/mem", call.thread)).is_err() {
        user::act_with(caller.uid(), caller.gid(), &[]);
    }
    let found = look();
    user::act_as_root();
    found
}

fn read_address(call: Call) -> Option<SocketAddr> {
    let mut bytes = [0; size_of::<libc::sockaddr_in6>()];
    let (pointer, length) = call.address;
    let bytes = &mut bytes[..length.min(size_of::<libc::sockaddr_in6>())];
    File::open(format!("/proc/{}/mem", call.thread)).ok()?.read_exact_at(bytes, pointer).ok()?;
    let family = u16::from_ne_bytes(*bytes.first_chunk()?);
    let port = u16::from_be_bytes(*bytes.get(2..)?.first_chunk()?);
    let ip = match family.into() {
        libc::AF_INET => IpAddr::from(*bytes.get(4..)?.first_chunk::<4>()?),
        libc::AF_INET6 => Ipv6Addr::from(*bytes.get(8..)?.first_chunk::<16>()?).to_canonical(),
        _ => return None,
    };
    Some(SocketAddr::new(ip, port))
}

/// A listed loopback address leads to the service's host, unless the sandbox has a server of its own there.
fn leads_out(address: SocketAddr, rules: &[LoopbackRule]) -> bool {
    match address {
        SocketAddr::V4(address) if address.ip().is_loopback() => {
            loopback::is_listed(rules, address) && try_bind(address.into()) != Err(Errno::ADDRINUSE)
        }
        // Where IPv6 is turned off, nothing can bind these, but they still mean the sandbox itself.
        _ if address.ip().is_loopback() || address.ip().is_unspecified() => false,
        // A pod has an address of its own, which its programs may use to reach each other.
        _ => !address.ip().is_multicast() && try_bind(SocketAddr::new(address.ip(), 0)).is_err(),
    }
}

fn try_bind(address: SocketAddr) -> Result<(), Errno> {
    let socket = new_socket(address.is_ipv6())?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    bind(&socket, &address)
}

fn new_socket(is_ipv6: bool) -> Result<OwnedFd, Errno> {
    let family = if is_ipv6 { AddressFamily::INET6 } else { AddressFamily::INET };
    socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)
}

/// Returns `None` if the call's descriptor is no TCP socket.
fn find_socket(call: Call) -> Option<Socket> {
    let Call { thread, fd, .. } = call;
    let path = format!("/proc/{thread}/fd/{fd}");
    let mut protocol = [0; 16];
    let length = rustix::fs::getxattr(&path, "system.sockprotoname", &mut protocol).ok()?;
    let is_ipv6 = match &protocol[..length] {
        b"TCP\0" => false,
        b"TCPv6\0" => true,
        _ => return None,
    };
    let field = |file: &str, name: &str| {
        let text = fs::read_to_string(format!("/proc/{thread}/{file}")).ok()?;
        Some(text.lines().find_map(|line| line.strip_prefix(name))?.trim().to_owned())
    };
    let flags = i32::from_str_radix(&field(&format!("fdinfo/{fd}"), "flags:")?, 8).ok()?;
    let process = Pid::from_raw(field("status", "Tgid:")?.parse().ok()?)?;
    let copy = pidfd_open(process, PidfdFlags::empty())
        .and_then(|process| pidfd_getfd(process, fd, PidfdGetfdFlags::empty()));
    Some(Socket { is_ipv6, flags, inode: fs::metadata(path).ok()?.ino(), copy: copy.ok() })
}

impl Interceptor {
    async fn take_over(self: Arc<Self>, call: Call, address: SocketAddr, socket: Socket) {
        if lock(&self.connected).contains(&socket.inode) {
            return self.listener.answer(call, Err(Errno::ISCONN));
        }
        let mut opening = pin!(self.outward.open(address));
        let early = timeout(HOLD, &mut opening).await;
        if matches!(early, Ok(None)) {
            return self.listener.answer(call, Err(Errno::CONNREFUSED));
        }
        let (source, result) = match self.redirect(call, socket) {
            Ok(redirected) => redirected,
            Err(errno) => return self.listener.answer(call, Err(errno)),
        };
        let arrival = self.outward.expect(source);
        self.listener.answer(call, result);
        let Some(connection) = arrival.await else { return };
        match early {
            Ok(admitted) => hand_over(connection, admitted),
            Err(_) => hand_over(connection, opening.await),
        }
    }

    /// Connects the program's socket to the guest's listener. Returns its address, and the call's result.
    fn redirect(&self, call: Call, socket: Socket) -> Result<(SocketAddr, Result<(), Errno>), Errno> {
        let mapped = SocketAddr::from((INTERCEPTED.ip().to_ipv6_mapped(), INTERCEPTED.port()));
        let target = if socket.is_ipv6 { mapped } else { INTERCEPTED.into() };
        let is_own = socket.copy.is_some();
        let connected = socket.copy.map_or_else(|| new_socket(socket.is_ipv6), Ok)?;
        if socket.is_ipv6 {
            let _ = sockopt::set_ipv6_v6only(&connected, false);
        }
        let result = match connect(&connected, &target) {
            Err(errno) if errno != Errno::INPROGRESS => return Err(errno),
            result => result,
        };
        if !is_own {
            sockopt::set_tcp_nodelay(&connected, true)?;
            rustix::io::ioctl_fionbio(&connected, socket.flags & libc::O_NONBLOCK != 0)?;
            if !self.listener.replace_socket(call, connected.as_fd(), socket.flags & libc::O_CLOEXEC != 0) {
                return Err(Errno::NETUNREACH);
            }
        }
        let mut remembered = lock(&self.connected);
        remembered.truncate(REMEMBERED_SOCKETS);
        remembered.push_front(rustix::fs::fstat(&connected)?.st_ino);
        Ok((getsockname(&connected)?.try_into()?, result))
    }
}
