//! The gRPC API: each call or stream is one line to the node.
//!
//! A stream asks the node for more, or reads more from its client, only when its last response has been
//! taken. So a client that does not read costs no memory.

use std::sync::Arc;

use async_stream::try_stream;
use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::{Request, Response, Status, Streaming, service::Routes};
use twinlog_engine::Request as EngineRequest;
use twinlog_node::{Call, Reply};
use twinlog_proto::{
    AcknowledgeRequest, Delivery, DropConsumerRequest, FRAME_BYTES_MAX, Inputs, Leadership, LogPage,
    LogRequest, NodeStatus, Nothing, Piece, ProduceRequest, ProduceResponse, StateRequest, SubscribeRequest,
    Timeline, produce_request, produce_response,
    twinlog_server::{Twinlog, TwinlogServer},
};

use crate::hub::Handle;

/// How much of all senders' inputs may wait for the engine.
const WAITING_BYTES_MAX: u32 = 16 << 20;
/// What a request counts for beside its inputs.
const REQUEST_OVERHEAD_BYTES: usize = 512;

type Unary<T> = Result<Response<T>, Status>;
type Responses<T> = BoxStream<'static, Result<T, Status>>;

pub(crate) async fn routes(node: Handle) -> anyhow::Result<Routes> {
    let api = Api { node, room: Arc::new(Semaphore::new(WAITING_BYTES_MAX as usize)) };
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_serving::<TwinlogServer<Api>>().await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(twinlog_proto::DESCRIPTORS)
    };
    Ok(Routes::new(TwinlogServer::new(api).max_decoding_message_size(FRAME_BYTES_MAX))
        .add_service(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?))
}

struct Api {
    node: Handle,
    room: Arc<Semaphore>,
}

/// Inputs that take up room until the engine has dropped them.
struct Waiting(Bytes, #[expect(dead_code, reason = "it is held to be dropped")] OwnedSemaphorePermit);

impl AsRef<[u8]> for Waiting {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

async fn admit(request: ProduceRequest, room: &Arc<Semaphore>) -> Result<EngineRequest, Status> {
    let bytes =
        (prost::Message::encoded_len(&request) + REQUEST_OVERHEAD_BYTES).min(WAITING_BYTES_MAX as usize);
    let permit = room.clone().acquire_many_owned(bytes as u32).await.expect("the semaphore is never closed");
    match request.body.ok_or_else(|| Status::invalid_argument("the request is empty"))? {
        produce_request::Body::Open(open) => Ok(EngineRequest::Open(open)),
        produce_request::Body::Inputs(inputs) => Ok(EngineRequest::Inputs(Inputs {
            inputs: Bytes::from_owner(Waiting(inputs.inputs, permit)),
            ..inputs
        })),
    }
}

impl Api {
    async fn call(&self, call: Call) -> Result<Reply, Status> {
        Ok(self.node.line().call(call).await?)
    }

    async fn carry_out(&self, call: Call) -> Unary<Nothing> {
        self.call(call).await.map(|_| Response::new(Nothing {}))
    }
}

fn unexpected(reply: Reply) -> Status {
    Status::internal(format!("unexpected reply {reply:?}"))
}

#[tonic::async_trait]
impl Twinlog for Api {
    type WatchStream = Responses<Leadership>;
    type ProduceStream = Responses<ProduceResponse>;
    type SubscribeStream = Responses<Delivery>;
    type ReadStateStream = Responses<Piece>;

    async fn watch(&self, _: Request<Nothing>) -> Unary<Self::WatchStream> {
        let mut leadership = self.node.leadership.clone();
        leadership.mark_changed();
        Ok(Response::new(Box::pin(try_stream! {
            while leadership.changed().await.is_ok() {
                let latest = *leadership.borrow_and_update();
                yield latest;
            }
        })))
    }

    async fn produce(&self, request: Request<Streaming<ProduceRequest>>) -> Unary<Self::ProduceStream> {
        let (mut line, room) = (self.node.line(), self.room.clone());
        let mut requests = Box::pin(request.into_inner().then(move |request| {
            let room = room.clone();
            async move { admit(request?, &room).await }
        }));
        Ok(Response::new(Box::pin(try_stream! {
            let (mut has_opened, mut is_sending) = (false, true);
            loop {
                let next = tokio::select! {
                    biased;
                    reply = line.receive() => Ok(reply),
                    request = requests.next(), if is_sending => Err(request),
                };
                let body = match next {
                    Ok(reply) => match reply? {
                        Reply::Opened(opened) => produce_response::Body::Opened(opened),
                        Reply::Answers(answers) => produce_response::Body::Answers(answers),
                        other => Err(unexpected(other))?,
                    },
                    Err(None) => {
                        is_sending = false;
                        continue;
                    }
                    Err(Some(request)) => {
                        let request = request?;
                        if matches!(request, EngineRequest::Open(_)) == std::mem::replace(&mut has_opened, true) {
                            Err(Status::invalid_argument("a stream opens one source, with its first request"))?;
                        }
                        line.send(Call::Engine(request));
                        continue;
                    }
                };
                yield ProduceResponse { body: Some(body) };
            }
        })))
    }

    async fn subscribe(&self, request: Request<SubscribeRequest>) -> Unary<Self::SubscribeStream> {
        let (mut line, mut call) =
            (self.node.line(), Call::Engine(EngineRequest::Subscribe(request.into_inner())));
        Ok(Response::new(Box::pin(try_stream! {
            while let Reply::Delivery(delivery) = line.call(std::mem::replace(&mut call, Call::NextDelivery)).await? {
                yield delivery;
            }
        })))
    }

    async fn read_state(&self, request: Request<StateRequest>) -> Unary<Self::ReadStateStream> {
        let (mut line, mut next) = (self.node.line(), Some(EngineRequest::ReadState(request.into_inner())));
        Ok(Response::new(Box::pin(try_stream! {
            while let Some(request) = next {
                let piece = match line.call(Call::Engine(request)).await? {
                    Reply::Piece(piece) => piece,
                    other => Err(unexpected(other))?,
                };
                next = (!piece.last).then_some(EngineRequest::NextPiece);
                yield piece;
            }
        })))
    }

    async fn acknowledge(&self, request: Request<AcknowledgeRequest>) -> Unary<Nothing> {
        self.carry_out(Call::Engine(EngineRequest::Acknowledge(request.into_inner()))).await
    }

    async fn drop_consumer(&self, request: Request<DropConsumerRequest>) -> Unary<Nothing> {
        self.carry_out(Call::Engine(EngineRequest::DropConsumer(request.into_inner()))).await
    }

    async fn quarantine_offenders(&self, _: Request<Nothing>) -> Unary<Nothing> {
        self.carry_out(Call::Engine(EngineRequest::QuarantineOffenders)).await
    }

    async fn resume(&self, _: Request<Nothing>) -> Unary<Nothing> {
        self.carry_out(Call::Resume).await
    }

    async fn read_log(&self, request: Request<LogRequest>) -> Unary<LogPage> {
        match self.call(Call::ReadLog(request.into_inner().from_txn)).await? {
            Reply::Log(page) => Ok(Response::new(page)),
            other => Err(unexpected(other)),
        }
    }

    async fn status(&self, _: Request<Nothing>) -> Unary<NodeStatus> {
        match self.call(Call::Status).await? {
            Reply::Status(status) => Ok(Response::new(NodeStatus { pid: std::process::id(), ..*status })),
            other => Err(unexpected(other)),
        }
    }

    async fn promote(&self, _: Request<Nothing>) -> Unary<Timeline> {
        match self.call(Call::Promote).await? {
            Reply::Promoted(timeline) => Ok(Response::new(timeline)),
            other => Err(unexpected(other)),
        }
    }
}
