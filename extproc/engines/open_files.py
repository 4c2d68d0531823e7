"""The limit on open files, which a large pool would exceed at its usual default of 1,024."""

import contextlib
import resource
import sys

# A subscription takes five, a replay two, and the HTTP connection one.
_FILES_PER_ENDPOINT = 8
_OTHER_FILES = 128  # These are kept for the listening ports, the gateway's connections and Redis.
_HIGHEST_LIMIT = 2**20  # The kernel refuses an unlimited number.


def raise_open_files_limit() -> None:
    """Raise the soft limit to the hard one. The router and each worker call this as they start."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _HIGHEST_LIMIT if hard == resource.RLIM_INFINITY else hard
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def open_files_problem(endpoints: int) -> str | None:
    """What is wrong if one process cannot follow this many endpoints."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = sys.maxsize if soft == resource.RLIM_INFINITY else soft
    needed = _OTHER_FILES + _FILES_PER_ENDPOINT * endpoints
    if needed <= limit:
        return None
    return (
        f"Following {endpoints} endpoints in one process needs {needed} open files, and the limit is {limit}. "
        "Raise the hard limit (ulimit -Hn), or use more --workers."
    )
