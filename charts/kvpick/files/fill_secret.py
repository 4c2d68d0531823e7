"""Gives each missing key of a Secret a random value. The arguments are its namespace, its name and the keys.

This runs in each pod before the picker. A value that the chart made up would differ at every render.
"""

import os
import secrets
import sys

from kubernetes import client, config

namespace, name, *keys = sys.argv[1:]
if os.environ.get("KUBECONFIG"):
    config.load_kube_config(persist_config=False)
else:
    config.load_incluster_config()
api = client.CoreV1Api()

while True:
    secret = api.read_namespaced_secret(name, namespace, _request_timeout=10)
    missing = [key for key in keys if not (secret.data or {}).get(key)]
    if not missing:
        break
    metadata = {
        # With the version, only the first of several pods succeeds, and the others then read what it wrote.
        "resourceVersion": secret.metadata.resource_version,
        "annotations": {f"generated.kvpick.dev/{key}": "true" for key in missing},
    }
    change = {"metadata": metadata, "stringData": {key: secrets.token_hex(32) for key in missing}}
    try:
        api.patch_namespaced_secret(name, namespace, change, _request_timeout=10)
    except client.ApiException as error:
        if error.status != 409:
            raise
