"""What doctor says of a pool and of permissions, against a real API server."""

import json

from tests.support import until
from tests.support.chart import installed_picker
from tests.support.command import KVPICK, run
from tests.support.site import INDEX, POOL


async def test_the_pool_and_each_permission_are_checked_with_the_flags_of_the_chart(namespace, site):
    arguments, env, account = await installed_picker(namespace, POOL)
    env = {"KUBECONFIG": await namespace.credentials(account)}

    async def failures(*flags):
        status, out, _ = await run(*KVPICK, "doctor", *arguments, *flags, "--json", env=env)
        found = " ".join(each["detail"] for each in json.loads(out)["checks"] if not each["ok"])
        assert status == bool(found)
        return found

    assert "No ready pod has the labels" in await failures()
    await site.pod("a", "127.0.0.2")
    assert await failures() == ""
    assert "There is no InferencePool other" in await failures("--pool-name=other")
    patch = [{"op": "replace", "path": "/rules/0/verbs", "value": ["list"]}, {"op": "remove", "path": "/rules/4"}]
    await namespace.kubectl("patch", "role", account, "--type=json", "-p", json.dumps(patch))
    found = await failures()
    assert "may not watch pods" in found
    assert "may not update the status of prefixindexes" in found
    assert "status" not in await namespace.get("prefixindex", INDEX)


async def test_a_pool_that_names_another_picker_or_that_a_gateway_refuses_fails_a_check(namespace, site):
    async def point_at(service):
        await namespace.patch("inferencepool", POOL, {"spec": {"endpointPickerRef": {"name": service, **port}}})

    async def report(status):
        conditions = [{"type": "ResolvedRefs", "status": status, "reason": "Why", "message": "Because."}]
        parents = [{"parentRef": {"name": "edge", "namespace": "gateways"}, "conditions": conditions}]
        await namespace.patch("inferencepool", POOL, {"status": {"parents": parents}}, "--subresource=status")

    async def shows(words):
        async def shown():
            detail = (await picker.failing()).get("pool-gateways")
            return words in (detail or "") if words else detail is None

        await until(shown)
        status, out, _ = await run(*KVPICK, "doctor", f"--admin-port={picker.ports['admin_port']}", "--json")
        found = [each["detail"] for each in json.loads(out)["checks"] if each["name"] == "pool-gateways"]
        assert (status, len(found)) == ((1, 1) if words else (0, 0))
        assert words in "".join(found)

    port = {"port": {"number": 9002}}
    await site.pod("a", "127.0.0.2")
    await point_at("old-picker")
    await report("True")
    picker = await site.picker("--resync-interval=1h")
    await shows("names Service old-picker:9002")
    await point_at("pool-kvpick")
    await shows("")
    await report("False")
    await shows("Gateway gateways/edge reports ResolvedRefs=False (Why: Because)")
    assert (await picker.state())["ready"]
