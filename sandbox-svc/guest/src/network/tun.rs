//! Takes the TCP connections that programs make under gVisor, through a network device that ends in the guest.

use std::{
    io,
    net::SocketAddr,
    os::fd::{AsRawFd, OwnedFd},
    sync::{Arc, Mutex},
};

use berth_proto::sandbox::TUN_DEVICE;
use rustix::{
    fs::{Mode, OFlags},
    net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netdevice, recv, send, socket_with},
};
use tokio::io::{Interest, unix::AsyncFd};

use super::{
    nat::{Action, LOCAL, Nat, Segment},
    outward::{Outward, hand_over},
};
use crate::lock;

/// Each packet costs two system calls, so they are as large as they can be.
const PACKET_BYTES: u32 = 65_000;

/// Makes the device, with a route to every address.
pub(super) fn open() -> io::Result<OwnedFd> {
    let device =
        rustix::fs::open("/dev/net/tun", OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty())?;
    // SAFETY: zeros are a valid request, and the kernel reads and writes no more than its size.
    unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        for (place, byte) in request.ifr_name.iter_mut().zip(TUN_DEVICE.bytes()) {
            *place = byte as libc::c_char;
        }
        request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as libc::c_short;
        if libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, &raw mut request) < 0 {
            return Err(io::Error::last_os_error());
        }
    }
    let any_socket = socket_with(AddressFamily::INET, SocketType::DGRAM, SocketFlags::CLOEXEC, None)?;
    let index = netdevice::name_to_index(any_socket, TUN_DEVICE)?.to_ne_bytes();
    // gVisor makes a route for the address's subnet, and a prefix of no bits makes that every address.
    let address = [[libc::AF_INET as u8, 0, 0, 0], index, attribute(libc::IFA_LOCAL), LOCAL.octets()];
    configure(libc::RTM_NEWADDR, libc::NLM_F_CREATE, address.as_flattened())?;
    let link = [[0; 4], index, [0; 4], [0; 4], attribute(libc::IFLA_MTU), PACKET_BYTES.to_ne_bytes()];
    // Older releases cannot change the size, and are only slower.
    let _ = configure(libc::RTM_NEWLINK, 0, link.as_flattened());
    Ok(device)
}

/// Returns the header of a netlink attribute that holds four bytes.
fn attribute(kind: u16) -> [u8; 4] {
    let ([a, b], [c, d]) = (8u16.to_ne_bytes(), kind.to_ne_bytes());
    [a, b, c, d]
}

/// Sends one netlink request, and returns its result.
fn configure(kind: u16, flags: i32, body: &[u8]) -> io::Result<()> {
    const HEADER_BYTES: usize = size_of::<libc::nlmsghdr>();
    let socket = socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    let length = (HEADER_BYTES + body.len()) as u32;
    let flags = (flags | libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16;
    let request =
        [&length.to_ne_bytes()[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], body].concat();
    send(&socket, &request, SendFlags::empty())?;
    let mut reply = [0; 256];
    recv(&socket, &mut reply, RecvFlags::empty())?;
    match reply[HEADER_BYTES..].first_chunk().map(|&code| i32::from_ne_bytes(code)) {
        Some(code @ ..0) => Err(io::Error::from_raw_os_error(-code)),
        _ => Ok(()),
    }
}

struct Device {
    file: AsyncFd<OwnedFd>,
    nat: Mutex<Nat>,
    outward: Arc<Outward>,
}

pub(super) async fn serve(file: OwnedFd, outward: Arc<Outward>) -> io::Result<()> {
    // SAFETY: an `OwnedFd` stays open and the same for as long as it is owned.
    let file = unsafe { AsyncFd::register_with_interest(file, Interest::READABLE) }?;
    let device = Arc::new(Device { file, nat: Mutex::default(), outward });
    let mut buffer = vec![0; u16::MAX.into()];
    loop {
        let read = |file: &OwnedFd| Ok(rustix::io::retry_on_intr(|| rustix::io::read(file, &mut buffer))?);
        let length = device.file.async_io(Interest::READABLE, read).await?;
        let packet = &mut buffer[..length];
        let Some(mut segment) = Segment::new(packet) else { continue };
        let action = lock(&device.nat).translate(&mut segment);
        match action {
            Action::Send => device.send(packet),
            Action::Ask => drop(tokio::spawn(device.clone().open(packet.to_vec()))),
            Action::Refuse => device.send(&segment.refusal()),
            Action::Drop => {}
        }
    }
}

impl Device {
    /// TCP sends again whatever is lost here.
    fn send(&self, packet: &[u8]) {
        let _ = rustix::io::write(self.file.get_ref(), packet);
    }

    /// Holds a connection's first packet back until the service has reached the host, so that the program
    /// learns the truth of whether it could.
    async fn open(self: Arc<Self>, mut packet: Vec<u8>) {
        let Some(mut segment) = Segment::new(&mut packet) else { return };
        let alias = segment.alias();
        let Some(admitted) = self.outward.open(segment.destination().into()).await else {
            lock(&self.nat).forget(alias);
            return self.send(&segment.refusal());
        };
        let arrival = self.outward.expect(SocketAddr::V4(alias));
        lock(&self.nat).admit(alias);
        lock(&self.nat).translate(&mut segment);
        self.send(&packet);
        match arrival.await {
            Some(connection) => hand_over(connection, Some(admitted)),
            None => lock(&self.nat).forget(alias),
        }
    }
}
