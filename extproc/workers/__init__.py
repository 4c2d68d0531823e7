"""Worker processes, for a replica that needs more than one core.

The first process is the *router*. It keeps the index, the load and flow control, and makes every pick, so nothing is
locked or shared. Each *worker* serves the ext-proc port, tokenizes, and reads a share of the engines. A worker runs the
same classes as a replica with no workers, with stand-ins for those that live in the router.

- `supervisor`: starts the workers, replaces any that dies, and drains them. It runs in the router. Start here.
- `router_side`: what the router does with one worker's calls.
- `worker`: builds and runs one worker, which has a `worker_pool` for each pool.
- `stand_ins`: the worker's stand-ins for the picker, the recorders, the metrics and the checks.
- `messages`: the plain data that the router sends to workers, which `view` collects.
- `usage`: adds the workers' CPU and memory to the router's process metrics.
- `link`: calls in both directions over a socket pair.
"""
