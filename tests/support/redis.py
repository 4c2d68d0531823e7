"""A real Redis or Valkey on loopback, and ways to make it fail."""

import asyncio
import contextlib
import signal

import redis.asyncio
import redis.exceptions

from tests.support import free_port, program, until

SECRET = "a secret for these tests"
PASSWORD = "pa55:w@rd/x"


class Server:
    def __init__(self, name, folder, flags):
        self.port = free_port()
        self._command = [program(f"{name}-server"), "--bind", "127.0.0.1", "--port", self.port, "--save", ""]
        self._command += ["--dir", folder, "--requirepass", PASSWORD, *flags]
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.asyncio.from_url(self.url, password=PASSWORD)
        self.settings = {"redis_url": self.url, "redis_password": PASSWORD, "index_secret": SECRET}
        self.env = {f"KVPICK_{name.upper()}": value for name, value in self.settings.items()}

    async def start(self):
        async def answers():
            with contextlib.suppress(redis.exceptions.ConnectionError):
                return await self.client.ping()

        self.process = await asyncio.create_subprocess_exec(*map(str, self._command), stdout=asyncio.subprocess.DEVNULL)
        await until(answers)

    async def kill(self):
        with contextlib.suppress(ProcessLookupError):
            self.process.kill()
        await self.process.wait()

    async def pause(self):
        self.process.send_signal(signal.SIGSTOP)

    async def resume(self):
        self.process.send_signal(signal.SIGCONT)


async def start_redis(rig, folder, name="redis", flags=()):
    server = Server(name, folder, flags)
    await server.start()
    rig.push_async_callback(server.kill)
    rig.push_async_callback(server.client.aclose)
    return server
