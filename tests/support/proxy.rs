//! A loopback proxy that can stop passing bytes, as a cut cable does.

use std::{
    io::{Read, Write},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Condvar, Mutex},
    thread,
};

/// Passes bytes one way, which is how a node uses the connection that it dials.
pub struct Proxy {
    pub address: SocketAddr,
    is_cut: Arc<(Mutex<bool>, Condvar)>,
}

impl Proxy {
    pub fn to(target: SocketAddr) -> Proxy {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Proxy { address: listener.local_addr().unwrap(), is_cut: Arc::default() };
        let is_cut = proxy.is_cut.clone();
        thread::spawn(move || {
            for from in listener.incoming().flatten() {
                let is_cut = is_cut.clone();
                thread::spawn(move || pass(from, target, &is_cut));
            }
        });
        proxy
    }

    pub fn cut(&self, is_cut: bool) {
        *self.is_cut.0.lock().unwrap() = is_cut;
        self.is_cut.1.notify_all();
    }
}

fn pass(
    mut from: TcpStream,
    target: SocketAddr,
    (is_cut, changed): &(Mutex<bool>, Condvar),
) -> std::io::Result<()> {
    let mut to = TcpStream::connect(target)?;
    to.set_nodelay(true)?;
    let mut buffer = vec![0; 1 << 16];
    loop {
        let length = from.read(&mut buffer).unwrap_or(0);
        drop(changed.wait_while(is_cut.lock().unwrap(), |is_cut| *is_cut).unwrap());
        if length == 0 {
            return to.shutdown(Shutdown::Both);
        }
        to.write_all(&buffer[..length])?;
    }
}
