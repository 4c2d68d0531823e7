"""Makes ids for stored responses that say which endpoint has them, so that no replica need remember it.

An id has the engines' usual form. Its first hex digits are a hash of the pod's UID and the endpoint's address.
"""

import hashlib
import secrets

from extproc.types import Endpoint

_PREFIX = "resp_"
_TAG_DIGITS = 12
_RANDOM_BYTES = 16


def new_id(endpoint: Endpoint) -> str:
    return f"{_PREFIX}{tag_of(endpoint)}{secrets.token_hex(_RANDOM_BYTES)}"


def tag_of(endpoint: Endpoint) -> str:
    return hashlib.sha256(f"{endpoint.spec.uid} {endpoint.id}".encode()).hexdigest()[:_TAG_DIGITS]


def tag_in(response_id: str) -> str:
    return response_id[len(_PREFIX) : len(_PREFIX) + _TAG_DIGITS]
