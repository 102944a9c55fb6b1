//! Connections between nodes. Each node dials every other to send, and listens to receive.

use std::{
    collections::HashMap,
    io,
    net::SocketAddr,
    sync::{Arc, Weak},
    time::Duration,
};

use futures_util::{SinkExt, StreamExt};
use tokio::{
    io::AsyncReadExt,
    net::{TcpListener, TcpStream},
    sync::mpsc,
    time::{sleep, timeout},
};
use tokio_util::codec::{FramedRead, FramedWrite};
use twinlog_node::Event;
use twinlog_proto::{MemberId, PeerFrame};

use crate::{Config, NodeConfig, hub::Handle, wire::PeerCodec};

const REDIAL: Duration = Duration::from_millis(50);
/// Frames beyond this many are dropped, which the protocol allows for.
const QUEUE_FRAMES_MAX: usize = 256;

/// The queues of frames to the other nodes.
pub(crate) struct Links(HashMap<MemberId, mpsc::Sender<PeerFrame>>);

impl Links {
    pub fn send(&self, to: MemberId, frame: PeerFrame) {
        self.0[&to].try_send(frame).ok();
    }
}

pub(crate) fn connect(config: &Config, me: &NodeConfig, listener: TcpListener, node: &Handle) -> Links {
    // Peers talk all the time, so a connection that has been stuck for this long is dead.
    let patience = config.silence_timeout * 25;
    tokio::spawn(accept(listener, patience, node.clone()));
    let others = (1..).zip(config.nodes_by_id()).filter(|(_, other)| other.name != me.name);
    let links = others.map(|(id, other)| {
        let (queue, frames) = mpsc::channel(QUEUE_FRAMES_MAX);
        tokio::spawn(dial(id, other.peer, frames, patience, node.clone()));
        (id, queue)
    });
    Links(links.collect())
}

async fn dial(
    id: MemberId,
    address: SocketAddr,
    mut frames: mpsc::Receiver<PeerFrame>,
    patience: Duration,
    node: Handle,
) {
    while !frames.is_closed() {
        let connection = timeout(patience, TcpStream::connect(address)).await;
        while frames.try_recv().is_ok() {}
        if let Ok(Ok(stream)) = connection {
            node.tell(Event::Connected(id));
            transmit(stream, &mut frames, patience).await.ok();
        }
        sleep(REDIAL).await;
    }
}

async fn transmit(
    mut stream: TcpStream,
    frames: &mut mpsc::Receiver<PeerFrame>,
    patience: Duration,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let (mut reader, writer) = stream.split();
    let mut writer = FramedWrite::new(writer, PeerCodec);
    let sending = async {
        let mut batch = Vec::new();
        while frames.recv_many(&mut batch, QUEUE_FRAMES_MAX).await > 0 {
            timeout(patience, writer.send_all(&mut futures_util::stream::iter(batch.drain(..).map(Ok))))
                .await??;
        }
        Ok(())
    };
    // Nothing comes back on this connection but its end.
    tokio::select! {
        result = sending => result,
        end = reader.read_u8() => end.map(drop),
    }
}

async fn accept(listener: TcpListener, patience: Duration, node: Handle) {
    let presences = Arc::default();
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                drop(tokio::spawn(receive(stream, patience, Arc::clone(&presences), node.clone())))
            }
            Err(error) => {
                tracing::warn!("cannot accept a peer's connection: {error}");
                sleep(REDIAL).await;
            }
        }
    }
}

/// Shared by a peer's connections. When the last one closes, the node is told.
struct Presence(MemberId, Handle);

impl Drop for Presence {
    fn drop(&mut self) {
        self.1.tell(Event::Closed(self.0));
    }
}

type Presences = std::sync::Mutex<Vec<Weak<Presence>>>;

async fn receive(stream: TcpStream, patience: Duration, presences: Arc<Presences>, node: Handle) {
    let mut frames = FramedRead::with_capacity(stream, PeerCodec, 64 << 10);
    let mut presence = None;
    while let Ok(Some(frame)) = timeout(patience, frames.next()).await {
        match frame {
            Ok(frame) => {
                presence.get_or_insert_with(|| presence_of(frame.from, &presences, &node));
                node.tell(Event::Frame(frame));
            }
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                return tracing::warn!("a peer sent {error}");
            }
            Err(_) => return,
        }
    }
}

fn presence_of(id: MemberId, presences: &Presences, node: &Handle) -> Arc<Presence> {
    let mut presences = presences.lock().expect("nothing panics under this lock");
    presences.retain(|presence| presence.strong_count() > 0);
    presences.iter().filter_map(Weak::upgrade).find(|presence| presence.0 == id).unwrap_or_else(|| {
        let presence = Arc::new(Presence(id, node.clone()));
        presences.push(Arc::downgrade(&presence));
        presence
    })
}
