"""What the picker reports about itself. Every other package may import this one.

- `metrics`: the Prometheus counters and histograms.
- `checks`: named health checks, which `/state`, the metrics and the PrefixIndex status show.
- `backlog`: decides when a queue of requests means overload, and reports that check.
- `logs`: the log's format, and helpers that keep clients' text out of it.
- `traces`: an OpenTelemetry span for each pick.
- `tasks`: background loops that log a failure and restart.

Add a counter or histogram in `metrics.Metrics`. Add a check by calling `Checks.report` with a new name, from the code
that can see the problem. Either one also needs a row in docs/operations.md, and a test enforces that.
"""
