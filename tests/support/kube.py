"""A real etcd and kube-apiserver on loopback. No kubelet runs, so tests set the status of pods themselves."""

import asyncio
import contextlib
import itertools
import json
import secrets
import subprocess
import time

from extproc.gateway.tls import self_signed
from tests.support import ROOT, free_port, program
from tests.support.command import run

LABELS = {"app": "model"}
_numbers = itertools.count()


class Cluster:
    def __init__(self, folder, stack):
        self.folder, self._stack, self.port = folder, stack, free_port()
        self.token = secrets.token_hex(16)
        for name, pem in zip(("sa.key", "sa.crt"), self_signed(), strict=True):
            (folder / name).write_bytes(pem)
        (folder / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")
        self.admin = self.kubeconfig(self.token)
        self.etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._start(
            "etcd",
            f"--data-dir=etcd --listen-client-urls={self.etcd} --advertise-client-urls={self.etcd}",
            f"--listen-peer-urls={peer} --initial-advertise-peer-urls={peer} --initial-cluster=default={peer}",
        )
        server = self._start(
            "kube-apiserver",
            f"--etcd-servers={self.etcd} --bind-address=127.0.0.1 --advertise-address=127.0.0.1",
            f"--secure-port={self.port} --cert-dir=certs --service-cluster-ip-range=10.96.0.0/16",
            "--authorization-mode=RBAC --token-auth-file=tokens.csv --disable-admission-plugins=ServiceAccount",
            "--service-account-issuer=https://issuer.test --service-account-key-file=sa.crt",
            "--service-account-signing-key-file=sa.key --endpoint-reconciler-type=none",
            "--watch-cache=false",  # With this etcd, a cached watch that names no version fails.
        )
        deadline = time.monotonic() + 180
        while self._kubectl("get", "--raw=/readyz").returncode:
            assert server.poll() is None, (folder / "kube-apiserver.log").read_text()[-2000:]
            assert time.monotonic() < deadline, "the API server did not become ready"
            time.sleep(0.25)

    def install(self, *paths):
        for path in paths:
            self._kubectl("apply", "-f", path).check_returncode()
        self._kubectl("wait", "--for=condition=Established", "crd", "--all").check_returncode()

    async def compact(self, revision):
        status, _, errors = await run(program("etcdctl"), f"--endpoints={self.etcd}", "compact", revision)
        assert status == 0, errors

    def kubeconfig(self, token, port=None, namespace="default"):
        path = self.folder / f"kubeconfig-{next(_numbers)}"
        server = f"https://127.0.0.1:{port or self.port}"
        cluster = {"server": server, "certificate-authority": str(self.folder / "certs/apiserver.crt")}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": namespace}}],
        }
        path.write_text(json.dumps(config))
        path.chmod(0o600)
        return str(path)

    def _kubectl(self, *arguments):
        flags = [f"--kubeconfig={self.admin}", f"--cache-dir={self.folder}/cache"]
        return subprocess.run([program("kubectl"), *flags, *arguments], capture_output=True, stdin=subprocess.DEVNULL)

    def _start(self, name, *flags):
        with (self.folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                [program(name), *" ".join(flags).split()], cwd=self.folder, stdout=log, stderr=log
            )
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process


@contextlib.contextmanager
def running_cluster(folder, crds=("inferencepool",)):
    with contextlib.ExitStack() as stack:
        cluster = Cluster(folder, stack)
        cluster.install(*(ROOT / f"crds/{name}.yaml" for name in crds))
        yield cluster


class Namespace:
    """A fresh namespace that enforces the `restricted` Pod Security level, as its administrator sees it."""

    def __init__(self, cluster):
        self.cluster, self.name = cluster, f"test-{next(_numbers)}"

    async def create(self):
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        await self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.name, "labels": labels}})
        return self

    async def call(self, name, *arguments, stdin=b""):
        """Run kubectl or helm here. Returns the exit status, the output and the errors."""
        folder = str(self.cluster.folder)
        env = {"KUBECONFIG": self.cluster.admin, "HOME": folder, "KUBECACHEDIR": f"{folder}/cache"}
        return await run(program(name), f"--namespace={self.name}", *arguments, stdin=stdin, env=env)

    async def kubectl(self, *arguments, stdin=b""):
        status, out, errors = await self.call("kubectl", *arguments, stdin=stdin)
        assert status == 0, errors
        return out

    async def helm(self, *arguments):
        status, out, errors = await self.call("helm", *arguments)
        assert status == 0, errors
        assert "PodSecurity" not in errors, errors
        return out

    async def apply(self, *objects):
        listing = {"apiVersion": "v1", "kind": "List", "items": objects}
        await self.kubectl("apply", "--validate=false", "-f", "-", stdin=json.dumps(listing).encode())

    async def get(self, *what):
        return json.loads(await self.kubectl("get", *what, "-o", "json"))

    async def patch(self, kind, name, change, *flags):
        await self.kubectl("patch", kind, name, "--type=merge", "-p", json.dumps(change), *flags)

    async def pool(self, name, *ports, labels=LABELS):
        spec = {"selector": {"matchLabels": labels}, "targetPorts": [{"number": port} for port in ports]}
        kind = {"apiVersion": "inference.networking.k8s.io/v1", "kind": "InferencePool"}
        await self.apply(kind | {"metadata": {"name": name}, "spec": spec})

    async def pod(self, name, ip, labels=LABELS, annotations=None, ready=True):
        security = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
        security |= {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
        # With a node, a deleted pod stays Terminating, as it does while a real one shuts down.
        spec = {"nodeName": "node", "containers": [{"name": "engine", "image": "none", "securityContext": security}]}
        metadata = {"name": name, "labels": labels, "annotations": annotations or {}}
        await self.apply({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        await self.set_ready(name, ready, podIP=ip, podIPs=[{"ip": ip}])

    async def set_ready(self, name, ready, **more):
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": str(ready)}], **more}
        await self.patch("pod", name, {"status": status}, "--subresource=status")

    async def delete_pod(self, name, at_once=False):
        await self.kubectl("delete", "pod", name, "--wait=false", *["--force", "--grace-period=0"] * at_once)

    async def credentials(self, account, port=None):
        """A kubeconfig for one of this namespace's service accounts."""
        token = (await self.kubectl("create", "token", account)).strip()
        return self.cluster.kubeconfig(token, port, self.name)


class Relay:
    """A TCP relay, to cut one client off from a server while others still reach it."""

    def __init__(self, target):
        self.port, self._target, self._writers, self._server = free_port(), target, set(), None

    async def open(self):
        self._server = await asyncio.start_server(self._relay, "127.0.0.1", self.port)

    def cut(self):
        self._server.close()
        for writer in self._writers:
            writer.transport.abort()

    async def _relay(self, reader, writer):
        async def copy(source, sink):
            self._writers.add(sink)
            with contextlib.suppress(OSError):
                while data := await source.read(65536):
                    sink.write(data)
            sink.close()
            self._writers.discard(sink)

        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target)
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))
