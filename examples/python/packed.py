"""The packed records that the gRPC API carries. docs/promises.md describes them under "File formats"."""

from io import BytesIO

OUTCOMES = ["committed", "rejected", "skipped", "quarantined", "dead_lettered", "parked", "refused", "duplicate"]


def varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def read_varint(records: BytesIO) -> int:
    [byte] = records.read(1)
    return byte if byte < 128 else byte & 127 | read_varint(records) << 7


def pack_input(type_id: int, payload: bytes) -> bytes:
    return varint(type_id) + varint(0) + varint(len(payload)) + payload  # 0: no idempotency key


def read_payload(records: BytesIO) -> bytes:
    """Reads an output or a reply."""
    read_varint(records)  # the type id
    return records.read(read_varint(records))


def read_outcome(records: BytesIO) -> str:
    """Reads an answer, and returns its outcome and any reason."""
    head = records.read(5)[0]  # A hash follows it.
    reason = records.read(read_varint(records)).decode() if head & 16 else ""
    if head & 32:
        read_payload(records)  # the handler's reply
    if head & 64:
        read_varint(records)  # the transaction that first answered
    return f"{OUTCOMES[head & 15]} {reason}".strip()
