"""Builds a replica from its settings. This is the only package that knows every other.

- `run`: runs a replica until a signal, or once for the doctor.
- `replica`: `App`, the parts that all pools share, and the order in which things start and drain.
- `gain`: shadow mode, the trace recorder and the access log.
- `served_pool`: the parts that each pool has for itself.
"""

from extproc.app.replica import App
from extproc.app.run import diagnose, serve

__all__ = ["App", "diagnose", "serve"]
