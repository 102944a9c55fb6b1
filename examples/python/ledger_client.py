"""Sends to the ledger and reads its postings, each once, through any failover. See README.md."""

import argparse
import json
import secrets
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from io import BytesIO
from pathlib import Path
from queue import SimpleQueue

import grpc
from google.protobuf.json_format import MessageToJson, ParseDict
from ledger_pb2 import Deposit, Posted, Transfer
from twinlog import client_pb2 as api
from twinlog.client_pb2_grpc import TwinlogStub

from packed import pack_input, read_outcome, read_payload

FRAME_INPUTS = 1000
TYPES = ["ledger.Deposit", "ledger.Transfer"]
TRANSIENT = {"UNAVAILABLE", "CANCELLED", "UNKNOWN", "INTERNAL", "DEADLINE_EXCEEDED"}  # a broken connection
OPTIONS = {
    "grpc.keepalive_time_ms": 2000,  # Pings find out a primary that has gone silent.
    "grpc.http2.ping_timeout_ms": 5000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.max_reconnect_backoff_ms": 1000,
    "grpc.max_receive_message_length": -1,
}


def connect(address: str, ca: Path | None, token: Path | None) -> TwinlogStub:
    if not ca:
        return TwinlogStub(grpc.insecure_channel(address, list(OPTIONS.items())))
    credentials = grpc.ssl_channel_credentials(ca.read_bytes())
    if token:
        bearer = grpc.access_token_call_credentials(token.read_text().strip())
        credentials = grpc.composite_channel_credentials(credentials, bearer)
    return TwinlogStub(grpc.secure_channel(address, credentials, list(OPTIONS.items())))


@contextmanager
def may_fail_over() -> Iterator[None]:
    """Leaves the block on an error after which it is safe to try again."""
    try:
        yield
    except grpc.RpcError as error:
        if error.code().name not in TRANSIENT:
            raise
        print(f"trying again: {error.details()}", file=sys.stderr)


def primaries(nodes: Sequence[TwinlogStub]) -> Iterator[TwinlogStub]:
    """Yields the primary, and finds it anew each time. It never gives up."""
    while True:
        reigns = {}
        for node in nodes:
            with may_fail_over():
                leadership = next(node.Watch(api.Nothing(), timeout=2))
                reigns[leadership.timeline, leadership.term] = node
        if reigns and max(reigns)[1] > 0:  # A node that does not lead says term 0.
            yield reigns[max(reigns)]
        time.sleep(0.2)


def send(nodes: Sequence[TwinlogStub], source: str, inputs: Sequence[Deposit | Transfer]) -> None:
    """Sends inputs[n] as number n + 1 of the source. The cluster runs no number twice."""
    opening, done = api.Open(source=source, owner=secrets.randbits(64)), 0
    for primary in primaries(nodes):
        requests = SimpleQueue[api.ProduceRequest | None]()
        requests.put(api.ProduceRequest(open=opening))
        with may_fail_over(), ExitStack() as stack:
            stack.callback(requests.put, None)
            responses = primary.Produce(iter(requests.get, None))
            opened = next(responses).opened
            if not opening.HasField("seen"):
                done = opened.source.floor  # An earlier run has got this far.
            opening.seen.CopyFrom(opened.seen)
            while batch := inputs[done : done + FRAME_INPUTS]:
                packed = b"".join(pack_input(TYPES.index(m.DESCRIPTOR.full_name), m.SerializeToString()) for m in batch)
                frame = api.Inputs(first_seq=done + 1, confirmed=done, types=TYPES, inputs=packed)
                requests.put(api.ProduceRequest(inputs=frame))
                outcomes: dict[int, str] = {}
                while len(outcomes) < len(batch):  # Answers may come out of order, or twice.
                    answers = next(responses).answers
                    opening.seen.txn = max(opening.seen.txn, answers.txn)
                    if answers.first_seq > done:
                        records = BytesIO(answers.answers)
                        outcomes |= {answers.first_seq + n: read_outcome(records) for n in range(answers.count)}
                for seq in sorted(outcomes):
                    print(seq, outcomes[seq], flush=True)
                done += len(batch)
            return


def read(nodes: Sequence[TwinlogStub]) -> None:
    """Follows the postings. Each connection asks for the one after the last that was printed."""
    request = api.SubscribeRequest(channel="postings", follow=True)
    for primary in primaries(nodes):
        with may_fail_over():
            for delivery in primary.Subscribe(request):
                request.seen.timeline_id = delivery.timeline_id or request.seen.timeline_id
                for run in delivery.outputs:
                    records, request.from_seq = BytesIO(run.outputs), run.first_seq
                    request.from_txn = request.seen.txn = run.txn
                    while records.tell() < len(run.outputs):
                        posted = Posted.FromString(read_payload(records))
                        print(request.from_seq, MessageToJson(posted, indent=None), flush=True)
                        request.from_seq += 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nodes", nargs="+", metavar="HOST:PORT")
    parser.add_argument("--send", type=Path, help="JSON Lines; without it, postings are read")
    parser.add_argument("--ca", type=Path, help="the cluster's ca.pem")
    parser.add_argument("--token", type=Path, help="a file with a token; needs --ca")
    args = parser.parse_args()
    nodes = [connect(address, args.ca, args.token) for address in args.nodes]
    if args.send:
        rows = map(json.loads, args.send.read_text().splitlines())
        send(nodes, args.send.name, [ParseDict(row, Deposit() if "account" in row else Transfer()) for row in rows])
    else:
        read(nodes)
