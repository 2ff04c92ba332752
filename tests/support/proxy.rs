//! A proxy that the test can cut. It has threads of its own, so it works while the test blocks.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    os::{
        fd::OwnedFd,
        unix::net::{UnixListener, UnixStream},
    },
    path::Path,
    sync::{Arc, Mutex},
    thread,
};

use rustix::net::{Shutdown, shutdown};

pub(crate) struct Proxy {
    pub(crate) url: String,
    listener: Arc<OwnedFd>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    sockets: Vec<Arc<std::fs::File>>,
    down: bool,
    /// New connections are accepted and never answered.
    silent: bool,
    unanswered: Vec<OwnedFd>,
    /// Data that holds these bytes is not delivered; every connection is cut instead, once.
    trap: Option<Vec<u8>>,
    /// The trap only swallows the data, and cuts nothing.
    holds: bool,
    /// Each connection that carries these bytes is cut instead, and the others are left.
    snare: Option<Vec<u8>>,
    snared: usize,
}

impl State {
    fn cut(&mut self) {
        self.sockets.drain(..).for_each(|socket| _ = shutdown(&*socket, Shutdown::Both));
    }
}

impl Proxy {
    pub(crate) fn to_service(address: &str) -> Self {
        let (listener, address) = (TcpListener::bind("127.0.0.1:0").unwrap(), address.to_owned());
        let url = format!("http://{}", listener.local_addr().unwrap());
        rustix::net::sockopt::set_tcp_nodelay(&listener, true).unwrap();
        Self::start(url, listener.into(), move || {
            let upstream = TcpStream::connect(&address)?;
            upstream.set_nodelay(true).map(|()| upstream.into())
        })
    }

    pub(crate) fn to_engine(socket: &Path) -> Self {
        let engine = super::engine::socket();
        Self::start(String::new(), UnixListener::bind(socket).unwrap().into(), move || {
            UnixStream::connect(&engine).map(Into::into)
        })
    }

    fn start(
        url: String,
        listener: OwnedFd,
        connect: impl Fn() -> std::io::Result<OwnedFd> + Send + 'static,
    ) -> Self {
        let proxy = Self { url, listener: Arc::new(listener), state: Arc::default() };
        let (listener, state) = (proxy.listener.clone(), proxy.state.clone());
        thread::spawn(move || {
            while let Ok(near) = rustix::net::accept_with(&*listener, rustix::net::SocketFlags::CLOEXEC) {
                let mut locked = state.lock().unwrap();
                if locked.silent {
                    locked.unanswered.push(near);
                    continue;
                }
                let (false, Ok(far)) = (locked.down, connect()) else { continue };
                let [near, far] = [near, far].map(|socket| Arc::new(std::fs::File::from(socket)));
                locked.sockets.retain(|socket| Arc::strong_count(socket) > 1);
                locked.sockets.extend([near.clone(), far.clone()]);
                for (from, to) in [(near.clone(), far.clone()), (far, near)] {
                    let state = state.clone();
                    thread::spawn(move || pump(&from, &to, &state));
                }
            }
        });
        proxy
    }

    /// Cuts every open connection. New ones work.
    pub(crate) fn cut(&self) {
        self.state.lock().unwrap().cut();
    }

    pub(crate) fn set_down(&self, down: bool) {
        let mut state = self.state.lock().unwrap();
        state.down = down;
        state.cut();
    }

    pub(crate) fn set_silent(&self, silent: bool) {
        let mut state = self.state.lock().unwrap();
        state.silent = silent;
        state.unanswered.clear();
    }

    pub(crate) fn cut_at(&self, bytes: &str) {
        self.state.lock().unwrap().trap = Some(bytes.into());
    }

    pub(crate) fn hold_at(&self, bytes: &str) {
        self.state.lock().unwrap().holds = true;
        self.cut_at(bytes);
    }

    pub(crate) fn cut_each_at(&self, bytes: &str) {
        self.state.lock().unwrap().snare = Some(bytes.into());
    }

    pub(crate) fn snared(&self) -> usize {
        self.state.lock().unwrap().snared
    }

    pub(crate) fn has_cut(&self) -> bool {
        self.state.lock().unwrap().trap.is_none()
    }
}

fn pump(mut from: &std::fs::File, mut to: &std::fs::File, state: &Mutex<State>) {
    let mut buffer = vec![0; 256 << 10];
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        let (data, mut state) = (&buffer[..length], state.lock().unwrap());
        let has = |bytes: &[u8]| data.windows(bytes.len()).any(|window| window == bytes);
        if state.snare.as_deref().is_some_and(has) {
            state.snared += 1;
            break;
        }
        if state.trap.take_if(|trap| has(trap)).is_some() {
            if std::mem::take(&mut state.holds) {
                continue;
            }
            state.cut();
        }
        drop(state);
        if to.write_all(data).is_err() {
            break;
        }
    }
    let _ = shutdown(to, Shutdown::Both);
}

impl Drop for Proxy {
    fn drop(&mut self) {
        let _ = shutdown(&*self.listener, Shutdown::Both);
        self.set_down(true);
    }
}
