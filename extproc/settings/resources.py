"""Opens the ports and files that flags name, with errors that say which flag to change."""

import os
import socket
from pathlib import Path

from extproc.settings.errors import SettingsError


def cannot_listen(flags: str, host: str, port: int, error: OSError) -> SettingsError:
    """Describe a failure to bind a port. `flags` names the flags that would change the address."""
    cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
    return SettingsError(f"cannot listen on {host} port {port}: {cause}; change {flags}")


def listen(flags: str, host: str, port: int) -> socket.socket:
    """Open a listening socket. Raises SettingsError."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except OSError as error:
        raise cannot_listen(flags, host, port, error) from error


def read_file(flag: str, path: Path) -> str:
    """Read the text file that `flag` names: UTF-8, or UTF-16 with a byte order mark. Raises SettingsError."""
    try:
        raw = path.read_bytes()
        return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise SettingsError(f"cannot read {flag} {path}: {error.strerror}") from error
    except ValueError as error:
        raise SettingsError(f"cannot read {flag} {path}: it is not UTF-8 text") from error
