"""The connections to the model servers: their KV events over ZeroMQ, and what they report over HTTP.

- `manager`: starts a subscriber and a scraper for each endpoint. Start here.
- `subscriber`: reads one engine's live events and applies them.
- `sequencer`: puts event batches in order, and notices gaps and restarts.
- `recovery`: fills a gap from the engine's replay buffer or from another replica's snapshot.
- `sockets`: the ZeroMQ subscription and the replay request.
- `low_water`: keeps ZeroMQ's thread from waking for every small message.
- `schedule`: spreads the timers of many engines over their period.
- `budget`: limits the bytes of events that wait to be applied.
- `open_files`: raises the limit on open files, and says how many a pool needs.
- `ports`: decides which ports an engine's events are read from.
- `scraper`: polls one engine's /metrics and /v1/models.
- `ranks`: gives each data-parallel rank behind one port an endpoint of its own.
- `refresh`: has the model lists read at once when they may be out of date.
- `listing`: lists the whole pool's models for a client.
- `gauges` and `info`: parse those answers.
- `recorder`: writes them to the endpoint and to the load.
- `event_recorder`: applies the events to the index.
- `sinks`: what crosses from the readers to those two recorders, which may be in another process.
- `client`: the HTTP client.

docs/contributing.md lists the places to change for another kind of engine.
"""
