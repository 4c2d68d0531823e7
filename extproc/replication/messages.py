"""The one kind of message that replicas send each other.

Old and new replicas run side by side during a rollout. So no field may be renamed, and a new one needs a default.
"""

import msgspec


class SharedPrompt(msgspec.Struct):
    """An `InFlightPrompt`, with its `BlockKeys` as bytes."""

    states: bytes
    block_size: int
    tokens: int
    exact: bool
    done: float


class RequestRouted(msgspec.Struct):
    id: int
    endpoint: str  # The endpoint's address, followed by its rank if it is a further one behind that port.
    uid: str  # Its pod's UID, which tells it from a later pod at the same address.
    parts: list[SharedPrompt]
    session: int | None = None


class PeerMessage(msgspec.Struct, omit_defaults=True):
    """Everything that one replica has had to say since its last message. Request ids are the sender's own."""

    sender: str
    sent_at: float  # The Unix time at which its oldest item was ready to send.
    began: list[RequestRouted] = []
    started: list[int] = []  # The requests that have had their first token.
    ended: list[tuple[int, str]] = []  # The requests that have ended, each with its outcome.
    live: list[int] | None = None  # All of the sender's requests in flight. A message with this is a heartbeat.
    holding: int | None = None  # The highest priority in the sender's queue.
    hello: bool = False  # The sender has just subscribed, and asks everyone to announce their requests again.
    missing: dict[str, list[int]] = {}  # For each replica, its live requests that the sender never heard begin.
    wanted: list[str] = []  # The endpoints of which the sender needs an up-to-date snapshot.
    stored: list[str] = []  # The endpoints whose stored snapshot is now as good as the sender's own index.
