"""A pool without Kubernetes: endpoints from flags, and from a file that is read again while we run."""

import asyncio
import ipaddress
import re
import socket
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from extproc.settings import Settings, SettingsError, port, read_file
from extproc.telemetry.checks import Checks
from extproc.types import EndpointSpec

_FORM = "HOST:PORT[,events=PORT][,replay=PORT][,role=ROLE]"
_ROLES = ("prefill", "decode", "both")
_ADDRESS = re.compile(r"(?:http://)?(?:\[(?P<six>[0-9a-f:.]+)\]|(?P<host>[\w.-]+)):(?P<port>\w+)(?:/v1)?/?", re.I)
_NUMERIC = re.compile(r"(?:.*\.)?(?:\d+|0x[0-9a-f]+)", re.I)  # The resolver would read 10.0.1 as 10.0.0.1.
_RELOAD_SECONDS = 1.0
_BLANK_READS = 3


def parse_endpoint(text: str) -> EndpointSpec:
    address, *options = (piece.strip() for piece in text.split(","))
    if address.lower().startswith("https://"):
        raise ValueError("engines are reached over plain HTTP, not https")
    if not (match := _ADDRESS.fullmatch(address)):
        raise ValueError(f"{address!r} is not of the form {_FORM}, with an IPv6 host in brackets")
    given = {"http": match["port"]}
    for option in filter(None, options):
        name, _, value = (piece.strip() for piece in option.lower().partition("="))
        if name not in ("events", "replay") and not (name == "role" and value in _ROLES):
            raise ValueError(f"{option!r} is not an option of {_FORM}, where ROLE is one of {', '.join(_ROLES)}")
        if given.setdefault(name, value) != value:
            raise ValueError(f"{name}= is given twice")
    role = given.pop("role", "")
    if 0 in (ports := {name: port(value) for name, value in given.items()}).values():
        raise ValueError("an engine's port cannot be 0")
    return EndpointSpec(
        match["six"] or match["host"], ports["http"], ports.get("events"), ports.get("replay"), role=role
    )


class StaticPool:
    def __init__(self, settings: Settings, checks: Checks, on_members: Callable[[list[EndpointSpec]], None]) -> None:
        self._settings, self._checks, self._on_members = settings, checks, on_members
        self._addresses: dict[str, str] = {}
        self._text, self._blank_reads, self._piped = "", 0, False

    async def start(self) -> None:
        """A mistake at start-up stops the picker. A later one leaves the pool as it was."""
        self._on_members(members := await self._members())
        self._checks.report("membership", None if members else f"{self._settings.endpoints_file} lists no endpoint.")

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_RELOAD_SECONDS)
            try:
                await self.start()
            except SettingsError as error:
                self._checks.report("membership", f"{error}. The last good list stays in use until this is mended.")

    async def _members(self) -> list[EndpointSpec]:
        lines = [("--endpoint", text) for text in self._settings.endpoint]
        if path := self._settings.endpoints_file:
            for number, line in enumerate(self._read(path).splitlines(), 1):
                if text := line.partition("#")[0].strip():
                    lines.append((f"{path}, line {number}", text))
        members: dict[tuple[str, int], EndpointSpec] = {}
        for place, text in lines:
            try:
                member = parse_endpoint(text)
                member = replace(member, host=await self._resolve(member.host))
                if members.setdefault((member.host, member.port), member) != member:
                    raise ValueError(f"{text!r} repeats an endpoint with other options")
            except ValueError as error:
                raise SettingsError(f"{place}: {error}") from error
        return list(members.values())

    def _read(self, path: Path) -> str:
        if not self._piped:  # A pipe gives its text only once.
            text, self._piped = read_file("--endpoints-file", path), path.is_fifo()
            # A file is blank for a moment while it is rewritten.
            self._blank_reads = 0 if text.strip() else self._blank_reads + 1
            if not 0 < self._blank_reads < _BLANK_READS:
                self._text = text
        return self._text

    async def _resolve(self, host: str) -> str:
        """Gateways take only IP addresses. A name keeps its address for as long as it still has it."""
        try:
            return str(ipaddress.ip_address(host))
        except ValueError:
            if _NUMERIC.fullmatch(host):
                raise
        try:
            found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            if host not in self._addresses:
                raise ValueError(f"the name {host!r} does not resolve") from error
        else:
            addresses = [str(entry[4][0]) for entry in sorted(found, key=lambda entry: entry[0] != socket.AF_INET)]
            if self._addresses.get(host) not in addresses:
                self._addresses[host] = addresses[0]
        return self._addresses[host]
