"""--tokenizer while the hub is away. The hub here is a small server that gives one model's files."""

import hashlib
from pathlib import Path

from aiohttp import web

from tests.support import free_port, until
from tests.support.command import ANY_PORT_FLAGS, KVPICK, run, serve
from tests.support.rig import CHAT, chat, spec

COMMIT = "c0" * 20


async def start_hub(rig, port):
    """It has the repository `ours/demo`, on the branch `v2` only."""
    files = {path.name: path.read_bytes() for path in Path(rig.model).iterdir()}

    async def handle(request):
        if "/ours/demo" not in request.path or not ("v2" in request.path or COMMIT in request.path):
            return web.Response(status=404, headers={"X-Error-Code": "RepoNotFound"})
        if "/tree/" in request.path:
            tree = [{"type": "file", "path": name, "size": len(data), "oid": COMMIT} for name, data in files.items()]
            return web.json_response(tree)
        if request.path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            return web.json_response({"id": "ours/demo", "sha": COMMIT, "siblings": siblings})
        data = files[request.path.rpartition("/")[2]]
        return web.Response(body=data, headers={"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(data).hexdigest()})

    runner = web.ServerRunner(web.Server(handle))
    await runner.setup()
    rig.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", port).start()


async def test_an_unreachable_hub_fails_a_check_until_it_answers_and_a_refused_name_stops_start_up(rig, tmp_path):
    port = free_port()
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    (engine,) = await rig.engines(1)
    endpoint = f"--endpoint={spec(engine)}"
    picker = await serve(rig, endpoint, "--tokenizer=ours/demo", "--tokenizer-revision=v2", env=env)
    await picker.listening(engine)
    assert (await picker.explain(CHAT, chat("Hi")))["token_source"] == "engine"
    assert "ours/demo" in (await picker.failing())["tokenizer"]

    async def recovered():
        return (await picker.explain(CHAT, chat("Hi")))["token_source"] == "local" and not await picker.failing()

    await start_hub(rig, port)
    await until(recovered)
    for name in ("ours/other", "not a name", str(tmp_path / "missing")):
        status, _, errors = await run(*KVPICK, "serve", endpoint, f"--tokenizer={name}", *ANY_PORT_FLAGS, env=env)
        assert (status, "cannot use --tokenizer" in errors) == (1, True)
