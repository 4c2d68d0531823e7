"""What the replicas of one pool share through Redis. A pick never waits for any of it.

- `replicator`: starts and stops the loops of this package.
- `load`: keeps every replica's requests in flight equal.
- `channel`: sends and receives `messages` over Redis pub/sub.
- `snapshots`: decides when to store an endpoint's index, and when to take over the stored one.
- `store`: reads and writes those snapshots.
- `strangers`: finds replicas that have another index secret.
- `client`: the connection, and the encryption of every value.

The key names, the fields of `messages` and the encryption are a stored format. docs/replicas.md describes it, and
tests/compat pins it.
"""
