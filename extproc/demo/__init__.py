"""What `kvpick demo` runs: the same chats routed by the picker and by round robin, with no GPU and no network.

- `chats`: sends multi-turn chats, and measures cache hits and time to first token.
- `comparison`: starts simulated engines and Envoy, and sends the chats once with each kind of routing.
- `contention`: tells whether the machine was too busy for the times to mean much.

To compare another kind of routing, add it to `comparison.compare`. `extproc.cli.demo` prints the results.
"""
