"""The model servers' side: their event sockets, replay, and what they say over HTTP."""
