"""Hosts of our own: network namespaces on a bridge. It takes root."""

import os
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Host:
    name: str
    namespace: str
    address: str
    hosts_file: Path

    def command(self, *command, hide=()):
        """Runs it on this host, whose name resolves to loopback as on Debian. Hidden folders look empty."""
        script = (
            'hostname "$1" && mount --bind "$2" /etc/hosts && shift 2 && '
            'while [ "$1" != -- ]; do mount -t tmpfs none "$1" && shift || exit 1; done && shift && exec "$@"'
        )
        inside = [
            "ip",
            "netns",
            "exec",
            self.namespace,
            "unshare",
            "--uts",
            "--mount",
            "sh",
            "-c",
            script,
            "sh",
        ]
        return [*inside, self.name, self.hosts_file, *hide, "--", *command]

    def run(self, *command):
        return subprocess.check_output(["ip", "netns", "exec", self.namespace, *command], text=True)

    def traffic(self):
        """The bytes received and sent by its interface."""
        [line] = [line for line in self.run("cat", "/proc/net/dev").splitlines() if "eth0:" in line]
        counts = line.partition(":")[2].split()
        return int(counts[0]), int(counts[8])


@dataclass(frozen=True)
class Network:
    gateway: str  # this host's address on the bridge
    hosts: list[Host]


def _ip(words):
    subprocess.run(["ip", *words.split()], check=True)


def _new_bridge():
    """Its name and the start of its addresses. Whoever makes the name has the addresses too."""
    for offset in range(512):
        tag = (os.getpid() + offset) % 512
        bridge = f"atbr{tag}"
        done = subprocess.run(["ip", "link", "add", bridge, "type", "bridge"], capture_output=True, text=True)
        if done.returncode == 0:
            # From the range that is set aside for tests of networks.
            return bridge, f"198.{18 + tag // 256}.{tag % 256}"
        assert "File exists" in done.stderr, done.stderr
    raise AssertionError("Every bridge is taken. Those of killed test runs stay: see `ip link`.")


@contextmanager
def network(folder, count=2, names=None):
    """With hosts of those names, or else with `count` hosts: node-0, node-1 and so on."""
    names = names or [f"node-{index}" for index in range(count)]
    with ExitStack() as undo:
        bridge, prefix = _new_bridge()
        undo.callback(_ip, f"link del {bridge}")
        _ip(f"addr add {prefix}.1/24 dev {bridge}")
        _ip(f"link set {bridge} up")
        addresses = {name: f"{prefix}.{index + 2}" for index, name in enumerate(names)}
        hosts = []
        for index, (name, address) in enumerate(addresses.items()):
            space = f"{bridge}n{index}"
            _ip(f"netns add {space}")
            undo.callback(_ip, f"netns del {space}")
            _ip(f"link add {space} master {bridge} up type veth peer name eth0 netns {space}")
            undo.callback(_ip, f"link del {space}")
            for setting in (f"addr add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
                _ip(f"-n {space} {setting}")
            lines = [f"127.0.0.1 localhost {name}", f"{prefix}.1 gateway"]
            lines += [f"{addresses[other]} {other}" for other in names if other != name]
            (folder / f"{name}.hosts").write_text("\n".join(lines) + "\n")
            hosts.append(Host(name, space, address, folder / f"{name}.hosts"))
        yield Network(f"{prefix}.1", hosts)
