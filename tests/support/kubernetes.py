"""A real Kubernetes with one node, named "node", and real pods.

with kubernetes_cluster(tmp_path) as cluster:
    cluster.new_namespace("team", rbac="role.yaml")
    monkeypatch.setenv("AIRFLOW_CONN_KUBERNETES", cluster.connection("team"))

It takes root and cgroup v1. The pods, the node and the test are on one network, with no route out.
There is no DNS and no kube-proxy, so a Service leads nowhere.
"""

import base64
import json
import secrets
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.container_image import PAUSE, busybox_image
from tests.support.network import network
from tests.support.servers import eventually, listens
from tests.support.stores import TOOLS, installed, minio

NODE = "node"
CPUS = 8  # the least that the node offers
_SCRIPT = Path(__file__).with_name("kubernetes_node.sh")
_PROGRAMS = [TOOLS / "kubernetes/bin", TOOLS / "containerd/usr/bin", TOOLS / "containerd/usr/sbin"]
_PATH = ":".join([*map(str, _PROGRAMS), "/usr/sbin:/usr/bin:/sbin:/bin"])
_PORT = 6443
_CONTROLLERS = [
    "disruption-controller",
    "garbage-collector-controller",
    "job-controller",
    "namespace-controller",
    "persistentvolume-binder-controller",
    "persistentvolume-protection-controller",
    "persistentvolumeclaim-protection-controller",
    "pod-garbage-collector-controller",
    "resourcequota-controller",
    "root-ca-certificate-publisher-controller",
    "serviceaccount-controller",
    "serviceaccount-token-controller",
    "taint-eviction-controller",
    "ttl-after-finished-controller",
]
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    # It asks for no credentials, so it listens only on the node's own loopback.
    "address": "127.0.0.1",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "healthzPort": 0,
    "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
    "cgroupDriver": "cgroupfs",
    "failCgroupV1": False,
    "failSwapOn": False,
    "protectKernelDefaults": True,
    "makeIPTablesUtilChains": False,
    "hairpinMode": "none",
    "oomScoreAdj": 0,
    "volumePluginDir": "/run/flex",
    "imageGCHighThresholdPercent": 100,
    "evictionHard": {"memory.available": "1Mi"},
    "resolvConf": "",
    "clusterDNS": ["127.0.0.1"],  # nothing answers there, but without one each pod gets a warning
}
_CONTAINERD = """version = 2
root = {root}
disabled_plugins = [
    "io.containerd.internal.v1.opt",
    "io.containerd.snapshotter.v1.aufs",
    "io.containerd.snapshotter.v1.btrfs",
    "io.containerd.snapshotter.v1.devmapper",
    "io.containerd.snapshotter.v1.zfs",
]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = {image}
restrict_oom_score_adj = true
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = {plugins}
conf_dir = {networks}
"""


class KubernetesCluster:
    """The pods reach the test's own servers at `gateway`. The daemons' logs are in `folder`."""

    image = "localhost/busybox:1"

    def __init__(self, folder, net, stack):
        self.folder, self.gateway = folder, net.gateway
        [self._host] = net.hosts
        self.server = f"https://{self._host.address}:{_PORT}"
        self._stack, self._first_process, self._daemons = stack, None, {}

    def kubectl(self, *args, stdin=""):
        """What it prints. It runs as the admin."""
        return self._run("kubectl", *args, stdin=stdin)

    def apply(self, *manifests):
        items = {"apiVersion": "v1", "kind": "List", "items": manifests}
        self.kubectl("apply", "--validate=strict", "--filename=-", stdin=json.dumps(items))

    def get(self, kind, namespace, *args):
        """`args` are kubectl's, as a name or a selector. `namespace` is None for a kind that has none."""
        where = [f"--namespace={namespace}"] if namespace else []
        text = self.kubectl("get", kind, *where, *args, "--output=json", "--ignore-not-found")
        found = json.loads(text) if text else {"items": []}
        return found.get("items", [found])

    def new_namespace(self, name, *, pod_security=None, rbac=None):
        """With the service account "airflow". `rbac` is a YAML file with a Role and a RoleBinding."""
        labels = {"pod-security.kubernetes.io/enforce": pod_security} if pod_security else {}
        self.apply(
            {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}},
            {
                "apiVersion": "v1",
                "kind": "ServiceAccount",
                "metadata": {"name": "airflow", "namespace": name},
            },
        )
        if rbac:
            self.kubectl("apply", f"--namespace={name}", f"--filename={Path(rbac).absolute()}")
        eventually(lambda: self.get("serviceaccount", name, "default"), "the account that pods run as")

    def connection(self, namespace, *, seconds=None):
        """Airflow's JSON for the account "airflow". Its token lasts for `seconds`, or else for a day.

        The API server remembers a good token for 10 s, so one in use may last that much longer.
        """
        if seconds is not None and seconds < 600:
            token = self._short_token(namespace, seconds)
        else:
            token = self._token(namespace, seconds or 86_400)
        extra = {"kube_config": json.dumps(self._kube_config(token)), "namespace": namespace}
        return json.dumps({"conn_type": "kubernetes", "extra": extra})

    def pod_template(self, *shared):
        """A pod in which this Python runs. It can write to the `shared` folders."""
        system = ["/usr", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache"]
        pythons = [sys.prefix, Path(sys.prefix).resolve(), sys.base_prefix]
        read_only = {str(path): True for path in [*system, *pythons] if Path(path).exists()}
        read_only |= {str(Path(folder).absolute()): False for folder in shared}
        volumes, mounts = [], []
        for index, path in enumerate(read_only):
            volumes.append({"name": f"host-{index}", "hostPath": {"path": path}})
            mounts.append({"name": f"host-{index}", "mountPath": path, "readOnly": read_only[path]})
        container = {"name": "torch", "image": self.image, "volumeMounts": mounts}
        return {"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [container], "volumes": volumes}}

    def minio(self):
        """The pods and the test reach it at one address."""
        return minio(self.folder, self.gateway)

    def set_gpus(self, count):
        """They are only counted: a pod that asks for some is given no device."""
        gpus = {"nvidia.com/gpu": str(count)}
        patch = json.dumps({"status": {"capacity": gpus, "allocatable": gpus}})
        self.kubectl("patch", "node", NODE, "--subresource=status", "--patch", patch)

    def evict(self, namespace, pod):
        """`pod` is its name. Returns before it has ended."""
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        path = f"/api/v1/namespaces/{namespace}/pods/{pod}/eviction"
        self.kubectl("create", "--raw", path, "--filename=-", stdin=json.dumps(eviction))

    def processes(self):
        """Those in pods, without each pod's pause."""
        found, outside = [], _pid_namespace(self._first_process)
        for process in self._first_process.children(recursive=True):
            with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
                inside = _pid_namespace(process) != outside and not process.name().startswith("runc")
                if inside and process.cmdline() not in (PAUSE, []):
                    found.append(process)
        return found

    def start(self, name):
        """The "api", the "controllers" or the "scheduler". The API server is ready when this returns."""
        assert name not in self._daemons, f"The {name} has not been killed"
        enter = ["nsenter", f"--target={self._first_process.pid}", "--net", "--uts", "--mount", "--pid"]
        with (self.folder / f"{name}.log").open("ab") as log:
            self._daemons[name] = subprocess.Popen(
                [*enter, *self._command(name)],
                # Memory is cheaper here than the CPU that collecting it takes.
                env={"PATH": _PATH, "GOGC": "400"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        if name == "api":
            self._wait_for(name, lambda: listens(_PORT, self._host.address) and self._api_is_ready())

    def kill(self, name):
        """With SIGKILL. The pods run on."""
        entry = self._daemons.pop(name)
        for process in psutil.Process(entry.pid).children():
            process.kill()
        entry.wait()

    def _run(self, *command, stdin="", check=True):
        done = subprocess.run(
            list(map(str, command)),
            input=stdin,
            env={"PATH": _PATH, "HOME": str(self.folder), "KUBECONFIG": str(self.folder / "kubeconfig")},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done.stdout

    def _api_is_ready(self):
        return self._run("kubectl", "get", "--raw=/readyz", check=False) == "ok"

    def _token(self, namespace, seconds):
        return self.kubectl("create", "token", "airflow", "-n", namespace, f"--duration={seconds}s").strip()

    def _short_token(self, namespace, seconds):
        """The API server issues none for less than 10 minutes, so this one is signed here, with its key."""
        import jwt

        token = self._token(namespace, 600)
        claims = jwt.decode(token, options={"verify_signature": False})
        # The server takes a token for a minute after its end.
        claims["exp"] = claims["iat"] + seconds - 60
        key, header = (self.folder / "key.pem").read_text(), jwt.get_unverified_header(token)
        return jwt.encode(claims, key, "RS256", header)

    def _kube_config(self, token):
        authority = base64.b64encode((self.folder / "certificate.pem").read_bytes()).decode()
        cluster = {"server": self.server, "certificate-authority-data": authority}
        return {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }

    def _command(self, name):
        key, certificate = self.folder / "key.pem", self.folder / "certificate.pem"
        client = [f"--kubeconfig={self.folder}/kubeconfig", "--leader-elect=false", "--secure-port=0"]
        return {
            "etcd": ["etcd", "--data-dir=/run/etcd"],
            "api": [
                "kube-apiserver",
                "--etcd-servers=http://127.0.0.1:2379",
                "--watch-cache=false",  # it needs a newer etcd
                f"--bind-address={self._host.address}",
                f"--advertise-address={self._host.address}",
                f"--secure-port={_PORT}",
                "--endpoint-reconciler-type=none",
                f"--tls-cert-file={certificate}",
                f"--tls-private-key-file={key}",
                f"--token-auth-file={self.folder}/tokens.csv",
                "--authorization-mode=RBAC",
                f"--service-account-key-file={key}",
                f"--service-account-signing-key-file={key}",
                f"--service-account-issuer={self.server}",
                "--service-cluster-ip-range=10.89.0.0/24",
                "--kubelet-preferred-address-types=Hostname",
                "--disable-admission-plugins=TaintNodesByCondition",  # no controller would lift its taint
            ],
            "controllers": [
                "kube-controller-manager",
                *client,
                f"--controllers={','.join(_CONTROLLERS)}",
                f"--service-account-private-key-file={key}",
                f"--root-ca-file={certificate}",
                "--flex-volume-plugin-dir=/run/flex",
            ],
            "scheduler": ["kube-scheduler", *client],
        }[name]

    def _configure(self):
        self._run(
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", 7, "-subj", "/CN=test"),
            *("-addext", f"subjectAltName=IP:{self._host.address}"),
            *("-keyout", self.folder / "key.pem", "-out", self.folder / "certificate.pem"),
        )
        token = secrets.token_hex(16)
        (self.folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
        (self.folder / "kubeconfig").write_text(json.dumps(self._kube_config(token)))
        (self.folder / "kubelet.yaml").write_text(json.dumps(_KUBELET))
        (self.folder / "image.tar").write_bytes(busybox_image(self.image))
        values = {
            "root": self.folder / "containerd",
            "image": self.image,
            "plugins": installed(TOOLS, "containerd/usr/lib/cni")[0],
            "networks": self.folder / "cni",
        }
        quoted = {name: json.dumps(str(value), ensure_ascii=False) for name, value in values.items()}
        (self.folder / "containerd.toml").write_text(_CONTAINERD.format(**quoted))
        prefix = self.gateway.rpartition(".")[0]
        addresses = {"type": "host-local", "subnet": f"{prefix}.0/24", "rangeStart": f"{prefix}.10"}
        plugins = [{"type": "bridge", "bridge": "cni0", "ipam": addresses}]
        (self.folder / "cni").mkdir()
        (self.folder / "cni/pods.conflist").write_text(
            json.dumps({"cniVersion": "1.0.0", "name": "pods", "plugins": plugins})
        )

    def _boot(self):
        node = self._boot_node()
        self.start("etcd")
        self.start("api")
        node.stdin.write(b"start the kubelet\n")
        self.start("controllers")
        self.start("scheduler")
        eventually(self._node_is_ready, (self.folder / "kubelet.log").read_text, seconds=90, pause=0.5)
        self._wait_for("controllers", lambda: self.get("serviceaccount", "default", "default"))

    def _boot_node(self):
        unshare = ["unshare", "--pid", "--ipc", "--cgroup", "--fork", "--kill-child", "--mount-proc"]
        first = [_SCRIPT, "boot", self._host.address, str(CPUS)]
        command = self._host.command(*unshare, *first, hide=["/run", "/var/lib", "/var/log"])
        log = self.folder / "node.log"
        with log.open("ab") as errors:
            node = subprocess.Popen(
                [_SCRIPT, "in_cgroups", *command],
                env={"PATH": _PATH},
                cwd=self.folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                bufsize=0,
                start_new_session=True,  # it must outlive an interrupt, to remove the cgroups
            )
        self._stack.enter_context(node)
        assert node.stdout.readline() == b"up\n", log.read_text()
        [outer] = psutil.Process(node.pid).children()
        [self._first_process] = outer.children()
        # A fork of the test would keep the pipe open.
        self._stack.callback(self._terminate)
        return node

    def _node_is_ready(self):
        conditions = [c for node in self.get("node", None) for c in node["status"].get("conditions", [])]
        return any(c["type"] == "Ready" and c["status"] == "True" for c in conditions)

    def _wait_for(self, name, condition):
        log, entry = self.folder / f"{name}.log", self._daemons[name]
        eventually(lambda: entry.poll() is not None or condition(), log.read_text, seconds=90, pause=0.5)
        assert entry.poll() is None, log.read_text()

    def _terminate(self):
        with suppress(psutil.NoSuchProcess):
            self._first_process.terminate()

    def _reap_daemons(self):
        for entry in self._daemons.values():
            entry.wait()


def _pid_namespace(process):
    return Path(f"/proc/{process.pid}/ns/pid").readlink()


@contextmanager
def kubernetes_cluster(folder):
    installed(TOOLS, "kubernetes/bin/kubelet")
    folder = Path(folder).absolute() / "kubernetes"
    folder.mkdir(mode=0o700, parents=True)
    with ExitStack() as stack:
        cluster = KubernetesCluster(folder, stack.enter_context(network(folder, names=[NODE])), stack)
        stack.callback(cluster._reap_daemons)
        cluster._configure()
        cluster._boot()
        yield cluster
