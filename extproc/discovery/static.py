"""A pool without Kubernetes, whose endpoints come from `--endpoint` flags and from `--endpoints-file`."""

import asyncio
import functools
import ipaddress
import re
import socket
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from extproc.settings import Settings, SettingsError
from extproc.settings.parsers import port
from extproc.settings.resources import read_file
from extproc.telemetry.checks import Checks
from extproc.types import EndpointSpec

_SYNTAX = "HOST:PORT[,events=PORT][,replay=PORT][,role=ROLE][,pool=NAME]"
_ROLES = ("prefill", "decode", "both")
# An address may also be written as an OpenAI base URL, such as http://host:8000/v1.
_ADDRESS = re.compile(
    r"(?:http(?P<tls>s)?://)?(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<host>[\w.-]+)):(?P<port>\w+)(?:/v1)?/?", re.I
)
# A host that ends in a number is a mistyped IP address. The resolver would accept it, and read 10.0.1 as 10.0.0.1.
_ENDS_IN_NUMBER = re.compile(r"(?:.*\.)?(?:\d+|0x[0-9a-f]+)", re.I)
_RELOAD_SECONDS = 1.0
# A file is blank for a moment while it is rewritten, so it counts as empty only after this many blank reads in a row.
_BLANK_READS_TO_EMPTY = 3
_CACHED_LINES = 4096  # The same lines are parsed every second, which is costly in a large pool.


@functools.lru_cache(_CACHED_LINES)
def parse_endpoint(text: str) -> EndpointSpec:
    """Parse one `--endpoint` value, or one line of the file. Raises ValueError with a message for the user."""
    address, *options = (piece.strip() for piece in text.split(","))
    match = _ADDRESS.fullmatch(address)
    if not match:
        raise ValueError(f"{address!r} is not of the form {_SYNTAX}, with an IPv6 host in brackets")
    values = {"http": match["port"]} | _parse_options(options)
    role = values.pop("role", "")
    pool = values.pop("pool", "")
    ports = {name: port(value) for name, value in values.items()}
    if 0 in ports.values():
        raise ValueError("an engine's port cannot be 0")
    host = match["ipv6"] or match["host"]
    return EndpointSpec(
        host, ports["http"], ports.get("events"), ports.get("replay"), role=role, tls=bool(match["tls"]), pool=pool
    )


def _parse_options(options: list[str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for option in options:
        if not option:
            continue
        name, _, value = (piece.strip() for piece in option.lower().partition("="))
        is_port = name in ("events", "replay")
        is_role = name == "role" and value in _ROLES
        if not is_port and not is_role and not (name == "pool" and value):
            raise ValueError(f"{option!r} is not an option of {_SYNTAX}, where ROLE is one of {', '.join(_ROLES)}")
        if name in values and values[name] != value:
            raise ValueError(f"{name}= is given twice")
        values[name] = value
    return values


@functools.lru_cache(_CACHED_LINES)
def _normal_ip_address(host: str) -> str:
    return str(ipaddress.ip_address(host))


class StaticPool:
    """Reads the file and resolves host names every second, and passes the endpoints to `on_endpoints` each time.

    A mistake at start-up stops the picker. A later mistake fails the `membership` check and leaves the pool unchanged.
    """

    def __init__(
        self, settings: Settings, checks: Checks, on_endpoints: Callable[[list[EndpointSpec]], None], name: str = ""
    ) -> None:
        """With --pool, only the endpoints of the pool with this name are passed on."""
        self._name = name
        self._settings = settings
        self._checks = checks
        self._on_endpoints = on_endpoints
        self._resolved: dict[str, str] = {}  # The IP address in use for each host name.
        self._file_text = ""
        self._blank_reads = 0
        self._is_pipe = False

    async def start(self) -> None:
        """Load the endpoints once. Raises SettingsError if the flags or the file have a mistake."""
        endpoints = await self._load()
        self._on_endpoints(endpoints)
        problem = None
        if not endpoints and self._name:
            problem = f"No endpoint has the option pool={self._name}."
        elif not endpoints:
            problem = f"{self._settings.endpoints_file} lists no endpoint. Add a HOST:PORT line for each engine."
        self._checks.report("membership", problem)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_RELOAD_SECONDS)
            try:
                await self.start()
            except SettingsError as error:
                self._checks.report("membership", f"{error}. The last good list stays in use until you fix this.")

    async def _load(self) -> list[EndpointSpec]:
        by_address: dict[tuple[str, int], EndpointSpec] = {}
        for source, text in self._lines():
            try:
                endpoint = parse_endpoint(text)
                if self._pool_of(endpoint) != self._name:
                    continue
                address = await self._resolve(endpoint.host)
                name = "" if ":" in endpoint.host or address == endpoint.host else endpoint.host
                endpoint = replace(endpoint, host=address, name=name)
                first = by_address.setdefault((endpoint.host, endpoint.port), endpoint)
                if first != endpoint:
                    raise ValueError(f"{text!r} repeats an endpoint with other options")
            except ValueError as error:
                raise SettingsError(f"{source}: {error}") from error
        return list(by_address.values())

    def _pool_of(self, endpoint: EndpointSpec) -> str:
        names = [name for name, _ in self._settings.pool]
        if endpoint.pool and endpoint.pool not in names:
            raise ValueError(f"there is no --pool {endpoint.pool}=PORT for the option pool={endpoint.pool}")
        if not endpoint.pool and len(names) > 1:
            raise ValueError(f"with several pools, each endpoint needs an option such as pool={names[0]}")
        return endpoint.pool or self._name

    def _lines(self) -> list[tuple[str, str]]:
        """Returns where each endpoint was given, for error messages, and its text."""
        lines = [("--endpoint", text) for text in self._settings.endpoint]
        if path := self._settings.endpoints_file:
            for number, line in enumerate(self._read_file(path).splitlines(), 1):
                text = line.partition("#")[0].strip()
                if text:
                    lines.append((f"{path}, line {number}", text))
        return lines

    def _read_file(self, path: Path) -> str:
        if self._is_pipe:  # A pipe can be read only once.
            return self._file_text
        text = read_file("--endpoints-file", path)
        self._is_pipe = path.is_fifo()
        if self._is_pipe and len(self._settings.pool) > 1:
            raise SettingsError("with several pools, --endpoints-file cannot be a pipe")
        if text.strip():
            self._blank_reads = 0
            self._file_text = text
        else:
            self._blank_reads += 1
            if self._blank_reads >= _BLANK_READS_TO_EMPTY:
                self._file_text = text
        return self._file_text

    async def _resolve(self, host: str) -> str:
        """Returns the host's IP address, since gateways do not accept a name as the destination.

        A change of address makes a new endpoint with an empty index. So a name keeps its address for as long as DNS
        still lists that address, and also while DNS fails.
        """
        try:
            return _normal_ip_address(host)
        except ValueError:
            if _ENDS_IN_NUMBER.fullmatch(host):
                raise
        try:
            records = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            if host not in self._resolved:
                raise ValueError(f"the name {host!r} does not resolve") from error
            return self._resolved[host]
        ipv4_first = sorted(records, key=lambda record: record[0] != socket.AF_INET)
        addresses = [str(socket_address[0]) for *_, socket_address in ipv4_first]
        if self._resolved.get(host) not in addresses:
            self._resolved[host] = addresses[0]
        return self._resolved[host]
