"""How busy and how healthy each endpoint is. Nothing here does I/O, and the clock is always passed in.

- `tracker`: the requests in flight on every endpoint, from all replicas. Start here.
- `endpoint`: the prompts in flight on one endpoint, and how much of each is still to be computed.
- `pending`: finds prompts in flight that share a prefix with a new one.
- `caches`: joins the index to the prompts in flight, for lookups and for KV events.
- `capacity`: corrects the tracked load with the engines' own gauges.
- `pace`: how often those gauges and the KV events are read.
- `outliers`: ejects endpoints that work worse than their peers, and takes them back.
- `results`: how an endpoint's recent requests ended, and the test that compares that with its peers.
- `accuracy`: counts how well events and cache hits match what we expected.
"""
