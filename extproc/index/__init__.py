"""The prefix index: which endpoint holds the KV cache of which prompt prefix. Nothing here does I/O.

A prompt is cut into blocks, and each block gets a key that depends on every token up to its end (`keys`). Two kinds of
table are built on those keys:

- Each endpoint has a `BlockTable`, from the engine's block hashes to our keys. KV events name parents and evicted
  blocks by hash alone, so this table is what makes events readable. A pick never reads it.
- The pool has one `Holders` table, from a key to the endpoints that hold the block. This is the table that a pick
  reads. Every endpoint's block table, anchors and history write their changes through to it.

    events:   msgpack -> decode -> EndpointCache.apply -> BlockTable -> Holders
    request:  token ids -> BlockHasher.extend -> Holders.depths -> cached tokens on each endpoint

The modules:

    prefix_index  The entry point: one `EndpointCache` for each endpoint, and the lookup of a prompt.
    keys          Computes block keys from token ids and the index secret.
    holders       The pool's table, and how much each way of holding a block saves.
    cache         Everything known about one endpoint's cache: its block table and its history.
    blocks        One endpoint's block table, and how events change it.
    layout        Learns the engine's cache groups, and says what a hit needs in each. vLLM's rules are here.
    groups        One endpoint's table for sliding-window, chunked and Mamba groups.
    loose         Blocks that wait for a moment for the prompt that places them.
    hybrids       The lookup for endpoints that have such groups, speculative decoding or offload chunks.
    anchors       Works out a parent block that no event announced, from the prompts in flight.
    history       Blocks that were routed to an endpoint and that no event has reported.
    events        KV events as plain data, the same for every engine.
    decoding      Turns an engine's msgpack into those events.
    packing       Decodes the usual messages quickly, straight into packed events.
    snapshot      The form in which one endpoint's cache is stored in Redis.
    table         The numpy hash table that the tables above are built on.
    kernels       The inner loops of those tables.
    layout_kernels  The inner loops of `layout`, `groups` and `hybrids`.
    compiling     Compiles those loops with numba.

A new engine's event format, or a new event field, belongs in `decoding`. If the field changes what an event means, also
make `packing` leave such events alone. A new offload tier needs a `Tier` in `events`, a flag in `holders` and a counter
in `kernels.ENTRY`, which changes the format of stored snapshots.
"""
