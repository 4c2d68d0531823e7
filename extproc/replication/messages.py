"""The one kind of message that replicas send each other. Later releases may add fields, and must default them."""

import msgspec


class Shard(msgspec.Struct):
    """One prompt of a booking."""

    states: bytes
    block_size: int
    tokens: int
    exact: bool
    done: float


class Began(msgspec.Struct):
    id: int
    endpoint: str
    uid: str
    parts: list[Shard]
    session: int | None = None


class PeerMessage(msgspec.Struct, omit_defaults=True):
    sender: str
    sent_at: float  # Unix time at which its oldest item was ready to send.
    began: list[Began] = []
    started: list[int] = []
    ended: list[tuple[int, str]] = []
    live: list[int] | None = None  # Every booking that the sender has. It doubles as the heartbeat.
    holding: int | None = None  # The highest priority in the sender's queue.
    hello: bool = False  # The sender has just subscribed, and wants everyone's bookings.
    missing: dict[str, list[int]] = {}  # By replica: bookings that it lists and that the sender never heard begin.
    wanted: list[str] = []  # Endpoints of which the sender wants a fresh snapshot.
    stored: list[str] = []  # Endpoints whose stored snapshot is, as of now, as good as what the sender knows.
