"""Envoy's side: the ext-proc messages, the exchange as a state machine, the gRPC server, TLS and health."""
