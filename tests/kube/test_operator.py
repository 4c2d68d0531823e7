"""A picker started as the chart starts it, under the chart's service account, against a real API server."""

import asyncio
import itertools

import pytest

from extproc.discovery import status
from extproc.discovery.api import Api
from extproc.telemetry.checks import Checks
from tests.support import until
from tests.support.chart import installed_picker
from tests.support.command import serve
from tests.support.gateways import by_metadata
from tests.support.kube import LABELS, Relay
from tests.support.rig import CHAT, COMPLETIONS, chat, completion, text
from tests.support.site import INDEX, POOL, Site

NO_RESYNC = "--resync-interval=1h"  # So that only the watch can have told the picker.


async def routes_to(picker, front, *engines):
    """Wait until exactly these are the pool, then see traffic reach each of them and no other."""
    wanted = {engine.address for engine in engines}

    async def followed():
        return set(await picker.endpoints()) == wanted

    await until(followed)
    replies = [await front.send("/ping") for _ in range(2 * len(engines) or 1)]
    assert {reply.engine or reply.status for reply in replies} == (wanted or {503})


async def failing(picker, check, words):
    async def reported():
        return words in (await picker.failing()).get(check, "")

    await until(reported)


async def test_each_membership_change_is_followed(rig, namespace, site):
    a = await site.pod("a", "127.0.0.2")
    picker = await site.picker(NO_RESYNC)
    front = await rig.front(picker)
    await routes_to(picker, front, a)

    b = await site.engine("::1")
    await namespace.pod("b", "::1", LABELS | {"track": "canary"}, ready=False)
    await namespace.pod("unrelated", "127.0.0.9", {"app": "other"})
    await routes_to(picker, front, a)
    await namespace.set_ready("b", True)
    await routes_to(picker, front, a, b)
    await namespace.pool(POOL, site.port, labels={"track": "canary"})
    await routes_to(picker, front, b)
    await namespace.pool(POOL, site.port)
    await namespace.set_ready("b", False)
    await routes_to(picker, front, a)

    # A second port is a second rank, with events and a cache of its own.
    second = await site.engine("127.0.0.2", rank=1, event_sources=False)
    await namespace.pool(POOL, site.port, site.port + 1)
    await picker.listening(a, second)
    body = completion(list(range(10, 75)))
    await rig.direct(second).send(COMPLETIONS, body)
    await picker.settled(second)
    assert await picker.holds(COMPLETIONS, body) == {a.address: 0, second.address: 64}
    assert (await front.send(COMPLETIONS, body)).engine == second.address
    await namespace.kubectl("annotate", "pod", "a", f"llm-d.ai/active-ports= {site.port + 1}, 99")
    await routes_to(picker, front, second)
    await namespace.kubectl("annotate", "pod", "a", "llm-d.ai/active-ports-")
    await routes_to(picker, front, a, second)

    await namespace.kubectl("delete", "inferencepool", POOL)
    await routes_to(picker, front)
    await failing(picker, "membership", "no InferencePool pool")
    await namespace.pool(POOL, site.port)
    await routes_to(picker, front, a)
    await namespace.delete_pod("a")  # It stays, Terminating and Ready.
    await routes_to(picker, front)

    for each in (await namespace.get("pods,inferencepools", "--show-managed-fields"))["items"]:
        assert "finalizers" not in each["metadata"]
        assert all(entry["manager"].startswith("kubectl") for entry in each["metadata"]["managedFields"])


async def test_a_new_pod_at_an_old_address_starts_with_an_empty_cache(rig, namespace, site):
    # The engine keeps running and has no replay, so only the pod's identity can empty the index.
    engine = await site.pod("old", "127.0.0.2", replay_port=None)
    picker = await site.picker(NO_RESYNC)
    await picker.listening(engine)
    await rig.direct(engine).send(COMPLETIONS, completion(list(range(10, 75))))
    await picker.settled(engine)
    assert (await picker.endpoints())[engine.address]["blocks"] == 4
    await namespace.pod("new", "127.0.0.2")
    await namespace.delete_pod("old", at_once=True)

    async def emptied():
        return [each["blocks"] for each in (await picker.endpoints()).values()] == [0]

    await until(emptied)


async def test_a_pod_deleted_while_the_watch_is_down_stops_receiving_traffic(rig, cluster, namespace, site):
    a, b = await site.pod("a", "127.0.0.2"), await site.pod("b", "127.0.0.3")
    await (relay := Relay(cluster.port)).open()
    rig.callback(relay.cut)
    picker = await site.picker("--resync-interval=500ms", api_port=relay.port)
    front = await rig.front(picker)
    await routes_to(picker, front, a, b)
    relay.cut()
    await failing(picker, "membership", "last known endpoints")
    await namespace.delete_pod("b", at_once=True)
    await namespace.pod("later", "127.0.0.9", {"app": "other"})
    # With the history compacted away, no watch can ever report the deletion.
    revision = (await namespace.get("pod", "later"))["metadata"]["resourceVersion"]
    await cluster.compact(revision)
    await routes_to(picker, front, a, b)
    assert (await picker.state())["ready"]
    await relay.open()
    await routes_to(picker, front, a)


async def test_a_rolling_replacement_of_every_pod_under_load_loses_no_request(rig, namespace, site):
    old = [await site.pod(f"old-{n}", f"127.0.0.{2 + n}", seconds_per_output_token=0.005) for n in range(3)]
    picker = await site.picker(f"--tokenizer={rig.model}")
    front, replies, rolling = await rig.front(picker), [], True
    await picker.listening(*old)

    async def user():
        while rolling:
            opening = text(200)  # A conversation rightly stays with its cache, so only new ones reach a new pod.
            for _ in range(3):
                replies.append(await front.send(CHAT, chat(opening, "Go on.", text(10), stream=True)))

    users = asyncio.gather(*(user() for _ in range(8)))
    for n, engine in enumerate(old):
        new = await site.pod(f"new-{n}", f"127.0.0.{12 + n}", seconds_per_output_token=0.005)
        await until(lambda: new.requests)  # noqa: B023
        await namespace.delete_pod(f"old-{n}")

        # What a preStop pause is for: the picker must hear of the deletion before the engine stops accepting.
        async def left(address=engine.address):
            return address not in await picker.endpoints()

        await until(left)
        sent = len(replies)
        await until(lambda: len(replies) >= sent + 8)  # noqa: B023
        await engine.stop(drain=True)
        await namespace.delete_pod(f"old-{n}", at_once=True)
    rolling = False
    await users
    assert {(reply.status, reply.body[-8:]) for reply in replies} == {(200, b"[DONE]\n\n")}
    assert len({reply.engine for reply in replies}) == 6


async def test_on_sigterm_it_fails_readiness_and_still_serves_for_a_while(rig, site):
    engine = await site.pod("a", "127.0.0.2")
    picker = await site.picker("--drain-delay=60s")
    front = await rig.front(picker)
    await routes_to(picker, front, engine)
    picker.process.terminate()

    async def unready():
        return not (await picker.state())["ready"]

    await until(unready)
    await routes_to(picker, front, engine)
    picker.process.terminate()
    assert await picker.process.wait() == 0


async def test_the_five_conformance_flags_are_enough_and_each_missing_permission_is_named(rig, namespace):
    site = Site(rig, namespace)
    await namespace.kubectl("create", "serviceaccount", "bare")
    flags = ["--pool-name", POOL, "--pool-namespace", namespace.name, "--zap-encoder", "json"]
    flags += ["--grpc-port", "9002", "--grpc-health-port", "9003"]
    picker = await serve(rig, *flags, env={"KUBECONFIG": await namespace.credentials("bare")})
    await namespace.pool(POOL, site.port)
    pools = "inferencepools.inference.networking.k8s.io"
    for number, (verb, resource) in enumerate(itertools.product(["list", "watch"], [pools, "pods"])):
        await failing(picker, "membership", f"may not {verb} {resource} in namespace {namespace.name}")
        assert verb == "watch" or not (await picker.state())["ready"]
        await namespace.kubectl("create", "role", f"r{number}", f"--verb={verb}", f"--resource={resource}")
        subject = f"--serviceaccount={namespace.name}:bare"
        await namespace.kubectl("create", "rolebinding", f"r{number}", f"--role=r{number}", subject)
    engine = await site.pod("a", "127.0.0.2")
    front = await rig.front(picker)
    await routes_to(picker, front, engine)
    assert (await front.send("/any", {"model": "unknown"})).engine == engine.address


async def test_a_picker_waits_unready_for_a_pool_that_is_not_yet_there(rig, namespace, site):
    await namespace.kubectl("delete", "inferencepool", POOL)
    engine = await site.pod("a", "127.0.0.2")
    picker = await site.picker(NO_RESYNC)
    await failing(picker, "membership", "no InferencePool pool")
    assert not (await picker.state())["ready"]
    await namespace.pool(POOL, site.port)
    await routes_to(picker, await rig.front(picker), engine)


@pytest.mark.parametrize("on", [True, False])
async def test_the_conformance_headers_work_only_behind_their_flag(rig, on):
    a, b = engines = await rig.engines(2)
    picker = await rig.picker(engines, conformance_headers=on)
    front = await rig.front(picker, edit=by_metadata(engines))
    reply = await front.send(
        "/any", headers={"test-epp-endpoint-selection": f"127.0.0.9, {b.address}", "subset": a.address}
    )
    assert reply.engine == (b.address if on else a.address)
    assert reply.headers.get("x-conformance-test-served-endpoint") == (b.address if on else None)


async def test_kubectl_shows_the_state_of_routing(rig, namespace, site):
    engine = await site.pod("a", "127.0.0.2")
    picker = await site.picker(f"--tokenizer={rig.model}")
    await picker.listening(engine)
    front, body = await rig.front(picker), completion(list(range(10, 75)))
    for _ in range(2):
        await front.send(COMPLETIONS, body)

    async def shown():
        header, row = (await namespace.kubectl("get", "prefixindex", INDEX)).splitlines()
        assert header.split()[:7] == ["NAME", "POOL", "ENDPOINTS", "BLOCKS", "HIT", "RATE", "HEALTHY"]
        return row.split()[:6] == [INDEX, POOL, "1", "4", "49%", "True"]

    await until(shown)
    assert "Membership" in await namespace.kubectl("describe", "prefixindex", INDEX)
    await namespace.kubectl("delete", "prefixindex", INDEX)
    await failing(picker, "status", "no PrefixIndex")
    await routes_to(picker, front, engine)


async def test_one_replica_writes_the_status_and_another_takes_over(namespace, site, monkeypatch):
    _, _, account = await installed_picker(namespace, POOL)
    monkeypatch.setenv("KUBECONFIG", await namespace.credentials(account))
    check = {"name": "kv-events", "ok": False, "detail": "Cause. Remedy."}

    def writer(endpoints):
        state = {"endpoints": [{"blocks": 1}] * endpoints, "hit_rate": None, "checks": [check]}
        return status.StatusWriter(Api(None), INDEX, lambda: state, Checks())

    async def written():
        return (await namespace.get("prefixindex", INDEX))["status"]

    first, second = writer(1), writer(2)
    await first.step()
    for _ in range(3):
        await second.step()
    assert (await written())["readyEndpoints"] == 1
    await second.step()
    await first.step()
    assert (await written())["readyEndpoints"] == 2
    conditions = {each["type"]: (each["status"], each["message"]) for each in (await written())["conditions"]}
    assert conditions["KvEvents"] == ("False", "Cause. Remedy.")
    assert conditions["Healthy"][0] == "False"
