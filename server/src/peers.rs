//! Connections between nodes. Each node dials every other to send, and listens to receive.

use std::{
    collections::HashMap,
    io,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use futures_util::{SinkExt, StreamExt};
use tokio::{
    io::AsyncReadExt,
    net::TcpStream,
    sync::mpsc,
    time::{sleep, timeout},
};
use tokio_util::codec::{FramedRead, FramedWrite};
use twinlog_node::Event;
use twinlog_proto::{Member, MemberId, PeerFrame};

use crate::{
    hub::Handle,
    listener::Port,
    setup::Current,
    tls::{Socket, Tls},
    wire::PeerCodec,
};

const REDIAL: Duration = Duration::from_millis(50);
/// Frames beyond this many are dropped, which the protocol allows for.
const QUEUE_FRAMES_MAX: usize = 256;

/// What all connections between nodes need.
#[derive(Clone)]
struct Peers {
    node: Handle,
    tls: Tls,
    current: Current,
    /// Peers talk all the time, so a connection that has been stuck for this long is dead.
    patience: Duration,
    presences: Arc<Mutex<Vec<Weak<Presence>>>>,
}

/// The queues of frames to the other nodes, by their names.
pub(crate) struct Links(Peers, HashMap<String, mpsc::Sender<PeerFrame>>);

impl Links {
    pub fn new(port: Port, tls: Tls, current: Current, node: Handle) -> Links {
        let patience = current.get().config.silence_timeout * 25;
        let peers = Peers { node, tls, current, patience, presences: Arc::default() };
        let accepting = peers.clone();
        tokio::spawn(async move {
            loop {
                tokio::spawn(accepting.clone().receive(port.accept().await));
            }
        });
        Links(peers, HashMap::new())
    }

    pub fn send(&mut self, to: MemberId, frame: PeerFrame) {
        let setup = self.0.current.get();
        let Some(name) = setup.member(to) else { return };
        if self.1.get(name).is_none_or(mpsc::Sender::is_closed) {
            let (queue, frames) = mpsc::channel(QUEUE_FRAMES_MAX);
            tokio::spawn(self.0.clone().dial(name.into(), frames));
            self.1.insert(name.into(), queue);
        }
        self.1[name].try_send(frame).ok();
    }
}

impl Peers {
    /// Keeps a connection to a node for as long as that is a member.
    async fn dial(self, name: String, mut frames: mpsc::Receiver<PeerFrame>) {
        let address =
            |setup: &crate::setup::Setup| setup.config.node(&name).ok().map(|(_, node)| node.peer_address());
        let mut has_warned = false;
        while let Some(dialled) = address(&self.current.get()).filter(|_| !frames.is_closed()) {
            let connect = async {
                let stream = TcpStream::connect(&dialled).await?;
                stream.set_nodelay(true)?;
                self.tls.connect_to_peer(&name, stream).await
            };
            let converse = async {
                let socket = timeout(self.patience, connect).await;
                while frames.try_recv().is_ok() {}
                let socket = socket??;
                self.current
                    .get()
                    .id_of(&name)
                    .into_iter()
                    .for_each(|id| self.node.tell(Event::Connected(id)));
                transmit(socket, &mut frames, self.patience).await
            };
            tokio::select! {
                Err(error) = converse => {
                    if error.kind() == io::ErrorKind::InvalidData && !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!("TLS with {name} at {dialled} fails: {error}");
                    }
                }
                () = self.current.until(|now| address(now).as_ref() != Some(&dialled)) => {}
            }
            sleep(REDIAL).await;
        }
    }

    async fn receive(self, stream: TcpStream) -> io::Result<()> {
        let (socket, shown) = timeout(self.patience, self.tls.accept_peer(stream)).await??;
        let mut frames = FramedRead::with_capacity(socket, PeerCodec, 64 << 10);
        let mut presence: Option<Arc<Presence>> = None;
        while let Some(frame) = timeout(self.patience, frames.next()).await? {
            let frame = frame.inspect_err(|error| {
                if error.kind() == io::ErrorKind::InvalidData {
                    tracing::warn!("a peer sent {error}");
                }
            })?;
            if presence.as_ref().is_none_or(|presence| presence.sender != (frame.group, frame.from)) {
                // An id means something only among the same members. The node takes no other frame for anybody's.
                let setup = self.current.get();
                if frame.group != Member::hash_of(&setup.members) {
                    self.node.tell(Event::Frame(PeerFrame { group: 0, ..PeerFrame::default() }));
                    continue;
                } else if !setup.member(frame.from).is_some_and(|name| shown.is_node(name)) {
                    tracing::warn!("a peer claims to be another than its certificate says");
                    break;
                }
                presence = Some(self.presence_of((frame.group, frame.from)));
            }
            self.node.tell(Event::Frame(frame));
        }
        Ok(())
    }

    fn presence_of(&self, sender: (u64, MemberId)) -> Arc<Presence> {
        let mut presences = self.presences.lock().expect("nothing panics under this lock");
        presences.retain(|presence| presence.strong_count() > 0);
        presences.iter().filter_map(Weak::upgrade).find(|presence| presence.sender == sender).unwrap_or_else(
            || {
                let presence =
                    Arc::new(Presence { sender, node: self.node.clone(), current: self.current.clone() });
                presences.push(Arc::downgrade(&presence));
                presence
            },
        )
    }
}

/// Returns only when the connection has ended.
async fn transmit(
    socket: Box<dyn Socket>,
    frames: &mut mpsc::Receiver<PeerFrame>,
    patience: Duration,
) -> io::Result<()> {
    let (mut reader, writer) = tokio::io::split(socket);
    let mut writer = FramedWrite::new(writer, PeerCodec);
    let sending = async {
        let mut batch = Vec::new();
        while frames.recv_many(&mut batch, QUEUE_FRAMES_MAX).await > 0 {
            timeout(patience, writer.send_all(&mut futures_util::stream::iter(batch.drain(..).map(Ok))))
                .await??;
        }
        Ok(0)
    };
    // Nothing comes back on this connection but its end.
    let end: io::Result<u8> = tokio::select! {
        end = sending => end,
        end = reader.read_u8() => end,
    };
    end.and(Err(io::ErrorKind::BrokenPipe.into()))
}

/// Shared by a peer's connections. When the last one closes, the node is told.
struct Presence {
    /// The hash of the members, and the peer's id among them.
    sender: (u64, MemberId),
    node: Handle,
    current: Current,
}

impl Drop for Presence {
    fn drop(&mut self) {
        if self.sender.0 == Member::hash_of(&self.current.get().members) {
            self.node.tell(Event::Closed(self.sender.1));
        }
    }
}
