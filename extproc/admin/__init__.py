"""HTTP for people and for Prometheus: /explain, /state and /metrics."""
