"""What doctor says of a pool and of permissions, against a real API server."""

import json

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
