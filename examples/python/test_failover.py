"""Runs the example against a real cluster, whose primary is killed in mid-stream. `check` runs this."""

import json
import os
import random
import socket
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

TWINLOG = os.environ["TWINLOG"]
EXAMPLE = Path(__file__).with_name("ledger_client.py")
ACCOUNTS, INPUTS, STRIDE = 50, 30_000, 5_000


def free_ports(count: int) -> int:
    """The first of some free ports, below those that outgoing connections get."""
    while True:
        first = random.randrange(8500, 9500)
        try:
            with ExitStack() as stack:
                for port in range(first, first + count):
                    stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
        except OSError:
            continue


@contextmanager
def running(*command: str | Path) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, pipesize=4096) as process:
        try:
            yield process
        finally:
            process.kill()


def test_each_input_and_posting_counts_once_through_a_failover(tmp_path: Path) -> None:
    def twinlog(*args: str) -> list[Any]:
        output = subprocess.check_output([TWINLOG, "-C", tmp_path, "--json", *args])
        return [json.loads(line) for line in output.splitlines()]

    def example(token: str, *args: str | Path) -> list[str | Path]:
        keys, nodes = tmp_path / "keys", [f"127.0.0.1:{port + offset}" for offset in (0, 2, 4)]
        return [sys.executable, EXAMPLE, *nodes, "--ca", keys / "ca.pem", "--token", keys / token, *args]

    # Deposits, then transfers, of which every hundredth is too large.
    rows, outcomes, balances = [], [], Counter[int]()
    postings: list[tuple[int, dict[str, str]]] = []
    for seq in range(1, INPUTS + 1):
        payer, payee = (0, seq) if seq <= ACCOUNTS else random.sample(range(1, ACCOUNTS + 1), 2)
        amount = 10**9 if not payer else seq if seq % 100 else 10**12
        posting = {"to": str(payee), "amount": str(amount)} | ({"from": str(payer)} if payer else {})
        rows.append(json.dumps(posting if payer else {"account": payee, "amount": amount}))
        outcomes.append(f"{seq} committed\n" if seq % 100 else f"{seq} rejected insufficient-funds\n")
        if seq % 100:
            postings.append((len(postings) + 1, posting))
            balances.update({payer: -amount, payee: amount})
    del balances[0]
    payments = tmp_path / "payments.jsonl"
    payments.write_text("\n".join(rows))

    port, settings = free_ports(6), tmp_path / "twinlog.toml"
    subprocess.check_call([TWINLOG, "init", tmp_path, "--secure", "--base-port", str(port)])
    settings.write_text('silence_timeout = "1s"\n' + settings.read_text())

    with ExitStack() as stack:
        names = "a", "b", "witness"
        nodes = {name: stack.enter_context(running(TWINLOG, "-C", tmp_path, "node", name)) for name in names}
        twinlog("status", "--wait", "protected", "--timeout", "60s")
        reader = stack.enter_context(running(*example("reader.token")))
        sender = stack.enter_context(running(*example("sender.token", "--send", payments)))
        assert reader.stdout and sender.stdout

        # The sender can be ahead of what is read here only by what its pipe holds.
        answered = list(islice(sender.stdout, STRIDE))
        posted = list(islice(reader.stdout, STRIDE // 2))
        [status] = twinlog("status", "--wait", "protected", "--timeout", "60s")
        assert 0 < status["counters"]["committed"] < INPUTS // 2
        answered += islice(sender.stdout, STRIDE)  # Sets the sender going again.
        nodes[status["primary"]].kill()

        assert answered + list(sender.stdout) == outcomes
        assert sender.wait() == 0
        posted += islice(reader.stdout, len(postings) - len(posted))
        assert [(int(seq), json.loads(text)) for seq, text in (line.split(" ", 1) for line in posted)] == postings

        # A second run finds nothing left to send.
        assert subprocess.check_output(example("sender.token", "--send", payments)) == b""
        assert {row["key"]: int(row["value"]["balance"]) for row in twinlog("state", "accounts")} == balances
