"""Measures what kvpick would gain on a user's traffic.

- `server`: takes the copies of requests that a gateway mirrors, and forwards nothing.
- `estimate`: works out the cache hits that were there to be had for each.
- `recorder`: writes a trace of mirrored or routed requests, for `kvpick replay`.
"""
