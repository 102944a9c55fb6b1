//! The gRPC API: each call or stream is one line to the node.
//!
//! A stream asks the node for more, or reads more from its client, only when its last response has been
//! taken. So a client that does not read costs no memory.

use async_stream::try_stream;
use futures_util::stream::BoxStream;
use tonic::{Request, Response, Status, Streaming, service::Routes};
use twinlog_connectors::Connectors;
use twinlog_engine::Request as EngineRequest;
use twinlog_node::{Call, Reply};
use twinlog_proto::{
    AcknowledgeRequest, Delivery, DropConsumerRequest, Finding, Leadership, LogPage, LogRequest, NodeStatus,
    Nothing, Operation, Piece, ProduceRequest, ProduceResponse, Question, REQUEST_BYTES_MAX,
    ResumeConnectorRequest, StateRequest, SubscribeRequest, Timeline,
    twinlog_server::{Twinlog, TwinlogServer},
};

use crate::{
    hub::Handle,
    questions::Questions,
    session::{Room, Session},
};

type Unary<T> = Result<Response<T>, Status>;
type Responses<T> = BoxStream<'static, Result<T, Status>>;

pub(crate) async fn routes(
    node: Handle,
    questions: Option<Questions>,
    connectors: Connectors,
) -> anyhow::Result<Routes> {
    let api = Api { node, questions, connectors, room: Room::default() };
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_serving::<TwinlogServer<Api>>().await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(twinlog_proto::DESCRIPTORS)
    };
    Ok(Routes::new(TwinlogServer::new(api).max_decoding_message_size(REQUEST_BYTES_MAX))
        .add_service(health)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?))
}

struct Api {
    node: Handle,
    /// A witness has none.
    questions: Option<Questions>,
    connectors: Connectors,
    room: Room,
}

impl Api {
    async fn call(&self, call: Call) -> Result<Reply, Status> {
        Ok(self.node.line().call(call).await?)
    }

    async fn carry_out(&self, call: Call) -> Unary<Nothing> {
        self.call(call).await.map(|_| Response::new(Nothing {}))
    }
}

pub(crate) fn unexpected(reply: Reply) -> Status {
    Status::internal(format!("unexpected reply {reply:?}"))
}

#[tonic::async_trait]
impl Twinlog for Api {
    type AskStream = Responses<Finding>;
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
        let mut session = Session::new(self.node.line(), request.into_inner(), self.room.beside());
        Ok(Response::new(Box::pin(try_stream! {
            loop {
                yield session.next_response().await?;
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

    async fn ask(&self, request: Request<Question>) -> Unary<Self::AskStream> {
        let questions = self.questions.as_ref().ok_or_else(|| Status::unavailable("a witness has no log"))?;
        let mut findings = questions.ask(request.into_inner()).await?;
        Ok(Response::new(Box::pin(try_stream! {
            while let Some(finding) = findings.recv().await {
                yield finding?;
            }
        })))
    }

    async fn acknowledge(&self, request: Request<AcknowledgeRequest>) -> Unary<Nothing> {
        self.carry_out(Call::Engine(EngineRequest::Acknowledge(request.into_inner()))).await
    }

    async fn drop_consumer(&self, request: Request<DropConsumerRequest>) -> Unary<Nothing> {
        self.carry_out(Call::Engine(EngineRequest::DropConsumer(request.into_inner()))).await
    }

    async fn operate(&self, request: Request<Operation>) -> Unary<Nothing> {
        self.carry_out(Call::Engine(EngineRequest::Operate(request.into_inner()))).await
    }

    async fn resume(&self, _: Request<Nothing>) -> Unary<Nothing> {
        self.carry_out(Call::Resume).await
    }

    async fn resume_connector(&self, request: Request<ResumeConnectorRequest>) -> Unary<Nothing> {
        let ResumeConnectorRequest { name, from } = request.into_inner();
        Ok(self.connectors.resume(&name, from).map(|()| Response::new(Nothing {}))?)
    }

    async fn read_log(&self, request: Request<LogRequest>) -> Unary<LogPage> {
        match self.call(Call::ReadLog(request.into_inner().from_txn)).await? {
            Reply::Log(page) => Ok(Response::new(page)),
            other => Err(unexpected(other)),
        }
    }

    async fn status(&self, _: Request<Nothing>) -> Unary<NodeStatus> {
        match self.call(Call::Status).await? {
            Reply::Status(status) => {
                let connectors = self.connectors.statuses(&status.totals.clone().unwrap_or_default());
                Ok(Response::new(NodeStatus { pid: std::process::id(), connectors, ..*status }))
            }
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
