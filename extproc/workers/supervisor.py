"""Starts the workers, replaces any that dies or hangs, and drains them. It runs in the router."""

import asyncio
import contextlib
import os
import pickle
import socket
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import structlog

from extproc.engines.ports import EventSource
from extproc.engines.sinks import Progress
from extproc.gateway.server import check_port_is_free, port_flag
from extproc.gateway.tls import Certificate
from extproc.settings import Settings, SettingsError
from extproc.telemetry.checks import Checks
from extproc.telemetry.tasks import keep_running
from extproc.tokenization.service import thread_count, usable_cores
from extproc.types import Endpoint
from extproc.workers.link import Link, LinkError, PoolLink, for_pool
from extproc.workers.messages import RouterView, WorkerConfig
from extproc.workers.router_side import RouterServices, WorkerShare

log = structlog.get_logger()

_MAX_AUTO_WORKERS = 16  # One router cannot keep more than about this many busy.
_SYNC_SECONDS = 0.05
_RESTART_DELAY_SECONDS = 0.5  # Without a pause, a worker that cannot start would take a whole core.
_STOP_SECONDS = 5.0
# A worker sends a heartbeat every second. It is killed after missing this many, or more while it starts.
_MAX_MISSED_HEARTBEATS = 15
_MAX_MISSED_WHILE_STARTING = 120


def worker_count(settings: Settings) -> int:
    """With `auto`, there is a worker for each core that the container may use, less one core for the router."""
    if settings.workers == "auto":
        return min(usable_cores() - 1, _MAX_AUTO_WORKERS)
    return settings.workers


@dataclass(slots=True)
class _Worker:
    process: asyncio.subprocess.Process
    link: Link
    shares: dict[str, WorkerShare]  # The keys are the pools' names.
    view: RouterView | None = None  # The last one that it was sent.
    serving: bool = False
    missed_heartbeats: int = 0
    loop_lag: float = 0.0
    buffered_bytes: int = 0

    def heartbeat(self, loop_lag: float, buffered_bytes: int) -> None:
        self.missed_heartbeats = 0
        self.loop_lag = loop_lag
        self.buffered_bytes = buffered_bytes

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()


class _PoolReaders:
    """An endpoint is read by the worker whose number is its slot, plus the pool's offset, modulo their count."""

    def __init__(self, pool: str, offset: int, workers: list[_Worker | None]) -> None:
        self._pool = pool
        self._offset = offset
        self._workers = workers

    def add(self, endpoint: Endpoint, source: EventSource | None, progress: Progress) -> None:
        if worker := self.reader_of(endpoint):
            worker.shares[self._pool].engines.add(endpoint, source, progress)

    def remove(self, endpoint: Endpoint) -> None:
        if worker := self.reader_of(endpoint):
            worker.shares[self._pool].engines.remove(endpoint)

    def request_snapshot(self, endpoint: Endpoint) -> None:
        if worker := self.reader_of(endpoint):
            worker.shares[self._pool].engines.request_snapshot(endpoint)

    def read_models(self) -> None:
        for worker in filter(None, self._workers):
            worker.shares[self._pool].link.notify("read_models")

    def reader_of(self, endpoint: Endpoint) -> _Worker | None:
        return self._workers[(endpoint.slot + self._offset) % len(self._workers)]


class Supervisor:
    """To the rest of the router, this is the ext-proc ports, and gives the readers of each pool's engines.

    Workers are numbered. A replacement takes the number of the worker that died, and goes on from where the index of
    each endpoint is.
    """

    def __init__(
        self,
        count: int,
        listeners: Mapping[str, Settings],
        pools: Mapping[str, RouterServices],
        certificate: Certificate | None,
        checks: Checks,
    ) -> None:
        """`listeners` has the settings of each pool's port, and of the front port."""
        self._pools = pools
        self._certificate = certificate
        self._checks = checks
        self._port_holders = {name: _hold_port(settings) for name, settings in listeners.items()}
        self.ports: dict[str, int] = {name: holder.getsockname()[1] for name, holder in self._port_holders.items()}
        shares = {
            name: replace(each, grpc_port=self.ports[name], max_buffered_bytes=max(each.max_buffered_bytes // count, 1))
            for name, each in listeners.items()
        }
        self._config = WorkerConfig(shares, self._view().key_pair, max(thread_count() // count, 1))
        self._workers: list[_Worker | None] = [None] * count
        self._tasks: list[asyncio.Task[None]] = []
        self._first_start = [asyncio.get_running_loop().create_future() for _ in range(count)]
        self._ready: frozenset[str] = frozenset()
        self._draining = False
        self.on_serving_changed: Callable[[], None] = lambda: None

    @property
    def serving(self) -> int:
        return sum(worker.serving for worker in self._running())

    @property
    def loop_lag(self) -> float:
        """How late the event loop of the busiest worker was at its last heartbeat."""
        return max((worker.loop_lag for worker in self._running()), default=0.0)

    @property
    def buffered_bytes(self) -> int:
        return sum(worker.buffered_bytes for worker in self._running())

    def pids(self) -> list[int]:
        return [worker.process.pid for worker in self._running()]

    async def start(self) -> None:
        """Returns once every worker serves the ext-proc port. Raises SettingsError if one cannot."""
        self._tasks = [asyncio.create_task(self._supervise(number)) for number in range(len(self._workers))]
        self._tasks += [keep_running(self._sync_views, "views"), keep_running(self._check_heartbeats, "heartbeats")]
        for problem in await asyncio.gather(*self._first_start):
            if problem:
                raise SettingsError(problem)

    async def set_ready(self, ready_pools: frozenset[str]) -> None:
        self._ready = ready_pools
        calls = [worker.link.call("set_ready", ready_pools) for worker in self._running() if worker.serving]
        # A worker that hangs must not hold up the health port or the drain.
        await asyncio.wait([asyncio.gather(*calls, return_exceptions=True)], timeout=1)

    async def drain(self, seconds: float) -> None:
        """Accept no new streams, and give the running ones this long to end. Workers go on reading their engines."""
        self._draining = True
        calls = [worker.link.call("drain", seconds) for worker in self._running()]
        await asyncio.gather(*calls, return_exceptions=True)

    async def stop(self) -> None:
        workers = list(self._running())
        for task in self._tasks:
            task.cancel()
        for worker in workers:
            worker.link.close()  # A worker ends when its link closes, once it has exported its traces.
        exits = asyncio.gather(*(worker.process.wait() for worker in workers))
        await asyncio.wait([exits], timeout=_STOP_SECONDS)
        for worker in workers:
            worker.kill()
        await exits
        for holder in self._port_holders.values():
            holder.close()

    def readers(self, pool: str) -> _PoolReaders:
        return _PoolReaders(pool, list(self._pools).index(pool), self._workers)

    async def _supervise(self, number: int) -> None:
        """Keep one worker running."""
        first_start = self._first_start[number]
        while not self._draining:
            try:
                problem = await self._run_worker(number)
            except OSError as error:
                problem = f"it cannot be started: {error.strerror}"
            if not first_start.done():
                first_start.set_result(f"worker {number} did not start: {problem}")
                return
            next(iter(self._pools.values())).metrics.worker_restarts.inc()
            log.warning("a worker ended and will be replaced", worker=number, cause=problem)
            detail = f"It is being replaced, because {problem}. Its requests failed. See the log and the memory limit."
            self._checks.report("workers", detail, f"worker {number} process")
            await asyncio.sleep(_RESTART_DELAY_SECONDS)

    async def _run_worker(self, number: int) -> str:
        """Run a worker until it ends, release all that it held, and return why it ended."""
        worker = await self._spawn(number)
        self._workers[number] = worker
        for name, services in self._pools.items():
            for endpoint in services.pool:
                if self.readers(name).reader_of(endpoint) is worker:
                    services.events.start_reading(endpoint)
        problem = None
        worker.view = self._view()
        try:
            await worker.link.call("serve", worker.view)
        except SettingsError as error:
            problem = str(error)
        except LinkError:
            pass
        else:
            self._began_serving(number, worker)
            await worker.link.closed.wait()

        self._workers[number] = None
        worker.link.close()
        worker.kill()
        for share in worker.shares.values():
            share.release()
        self.on_serving_changed()
        status = await worker.process.wait()
        return problem or (f"it was killed by signal {-status}" if status < 0 else f"it exited with status {status}")

    def _began_serving(self, number: int, worker: _Worker) -> None:
        worker.serving = True
        worker.missed_heartbeats = 0
        worker.link.notify("set_ready", self._ready)
        self._checks.report("workers", None, f"worker {number} process")
        self.on_serving_changed()
        if not self._first_start[number].done():
            self._first_start[number].set_result(None)

    async def _spawn(self, number: int) -> _Worker:
        ours, theirs = socket.socketpair()
        with theirs:
            # The worker gets our import path and no other, so it runs the same code whatever folder it starts in.
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "extproc.workers", str(theirs.fileno())),
                stdin=asyncio.subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        assert process.stdin
        process.stdin.write(pickle.dumps(self._config))  # The settings hold secrets, so they are not arguments.
        process.stdin.close()
        link = Link()
        shares = {
            name: WorkerShare(f"worker {number}", PoolLink(link, name), each) for name, each in self._pools.items()
        }
        worker = _Worker(process, link, shares)
        handlers: dict[str, Callable[..., Any]] = {"heartbeat": worker.heartbeat}
        for name, share in shares.items():
            handlers |= for_pool(name, share.handlers())
        await link.open(ours, handlers)
        return worker

    def _view(self) -> RouterView:
        key_pair = self._certificate.current() if self._certificate else None
        return RouterView(key_pair, {name: services.view() for name, services in self._pools.items()})

    async def _sync_views(self) -> None:
        while True:
            await asyncio.sleep(_SYNC_SECONDS)
            view = self._view()
            for worker in self._running():
                if view != worker.view:
                    worker.link.notify("set_view", view)
                worker.view = view

    async def _check_heartbeats(self) -> None:
        """Counting our own rounds, and not seconds, keeps a stall of the router from killing its workers."""
        while True:
            await asyncio.sleep(1)
            for worker in self._running():
                worker.missed_heartbeats += 1
                limit = _MAX_MISSED_HEARTBEATS if worker.serving else _MAX_MISSED_WHILE_STARTING
                if worker.missed_heartbeats >= limit:
                    log.warning("a worker does not answer, and is being killed", pid=worker.process.pid)
                    worker.kill()

    def _running(self) -> Iterator[_Worker]:
        return filter(None, self._workers)


def _hold_port(settings: Settings) -> socket.socket:
    """Bind the ext-proc port without listening. That fixes the number of port 0, and keeps it while workers restart."""
    host = settings.listen_host
    check_port_is_free(port_flag(settings), host, settings.grpc_port)
    holder = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    holder.bind((host, settings.grpc_port))
    return holder
