"""HTTP for people and for Prometheus: /explain, /state, /doctor and /metrics."""
