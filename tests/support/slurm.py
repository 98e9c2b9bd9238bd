"""A real Slurm with no accounting: the nodes n1 and n2, and "login" with the controller and sshd.

with slurm_cluster(tmp_path) as cluster:
    cluster.run("sbatch", "--nodes=2", "--wrap", "srun hostname")
    monkeypatch.setenv("AIRFLOW_CONN_SLURM", cluster.connection())

It takes root. Each host has its own network, processes and /run, and all share the rest of the disk.
Without cgroups, nothing holds a job to its CPUs or its memory, and Slurm loses a process that is orphaned.
"""

import json
import re
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.network import network
from tests.support.servers import eventually, listens

NODES = ("n1", "n2")
_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_PARTITIONS = {
    "main": "Default=YES",
    "urgent": "PriorityTier=2",  # its jobs preempt those of all the others
    "short": "MaxTime=2",
    "cancelled": "PreemptMode=CANCEL",
    "graceful": "GraceTime=10",
}
_SETTINGS = {
    "ClusterName": "test",
    "SlurmUser": "root",
    "SlurmctldPidFile": "/run/slurmctld.pid",
    "SlurmdPidFile": "/run/slurmd.pid",
    "SlurmdSpoolDir": "/run/slurmd",
    "ProctrackType": "proctrack/linuxproc",
    "TaskPlugin": "task/none",
    "MpiDefault": "none",
    "MailProg": "/bin/true",
    "SelectType": "select/cons_tres",
    "SelectTypeParameters": "CR_CPU_Memory",
    "DefMemPerCPU": 500,  # or a job would take all of a node's
    "GresTypes": "gpu",
    "SlurmdParameters": "config_overrides",
    "SchedulerParameters": "sched_interval=1,sched_min_interval=0,batch_sched_delay=0,bf_interval=1",
    "ReturnToService": 2,
    "KillWait": 10,
    "PreemptType": "preempt/partition_prio",
    "PreemptMode": "REQUEUE",
}
# A host's first process. It ends with its input, so with the test, and the kernel then kills all the others.
_BOOT = """set -e
trap exit TERM
mount --bind "$1" /etc/passwd
[ -z "$2" ] || mount -t tmpfs -o ro none "$2"
mkdir /run/sshd /run/slurmd
ln -s /dev/null /run/gpu0
ln -s /dev/zero /run/gpu1
echo up
while read -r _; do :; done
"""


class SlurmCluster:
    """`env` lets Slurm's commands find it. `hidden` looks empty and read-only on the nodes.

    The nodes reach the test's own servers at `gateway`. The daemons' logs are in `folder`.
    """

    def __init__(self, folder, net, munge_socket, stack):
        self.folder, self.gateway = folder, net.gateway
        self.home, self.hidden = folder / "home", folder / "hidden"
        self.env = {"SLURM_CONF": str(folder / "slurm.conf"), "HOME": str(self.home)}
        self._hosts = {host.name: host for host in net.hosts}
        self._login = self._hosts["login"].address
        self._munge_socket, self._stack = munge_socket, stack
        self._first_processes, self._daemons = {}, {}

    def connection(self, **extra):
        """Airflow's JSON for the login node. An extra that is None is left out."""
        host_key = " ".join((self.folder / "host_key.pub").read_text().split()[:2])
        extra = {"key_file": str(self.folder / "user_key"), "host_key": host_key, **extra}
        extra = {name: value for name, value in extra.items() if value is not None}
        address = {"host": self._login, "port": 22}
        return json.dumps({"conn_type": "ssh", "login": "root", **address, "extra": extra})

    def run(self, *command, stdin=""):
        """What it prints. It runs beside the test, in `home`."""
        assert command[0] not in ("srun", "salloc"), "It would listen on every interface. Run it in a job."
        done = subprocess.run(
            list(map(str, command)),
            input=stdin,
            env={"PATH": _PATH, **self.env},
            cwd=self.home,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def jobs(self, states=None):
        """`states` is squeue's, as "all". Without it, those that have not ended."""
        columns = "JobID:\x1f,Name:\x1f,State:\x1f,Reason:\x1f,RestartCnt:\x1e"
        chosen = [f"--states={states}"] if states else []
        rows = self.run("squeue", "--noheader", "--sort=i", f"--Format={columns}", *chosen).split("\x1e\n")
        return [
            {"id": job_id, "name": name, "state": state, "reason": reason, "restarts": int(restarts)}
            for job_id, name, state, reason, restarts in (row.split("\x1f") for row in rows[:-1])
        ]

    def submitted(self):
        """The id of every job that sbatch was given, also of those that squeue has forgotten."""
        log = (self.folder / "controller.log").read_text()
        return re.findall(r"_slurm_rpc_submit_batch_job: JobId=(\d+)", log)

    def processes(self):
        """Those of jobs, on both nodes, and what jobs have left behind."""
        found = []
        for node in NODES:
            for process in self._first_processes[node].children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    if process.name() != "slurmstepd" and process.status() != psutil.STATUS_ZOMBIE:
                        found.append(process)
        return found

    def cancel_all(self):
        self.run("scancel", "--me")
        eventually(lambda: not self.jobs(), lambda: f"an empty queue: {self.jobs()}")

    def start(self, name):
        """The "controller" or "sshd". Returns once it listens."""
        command, port = {
            "controller": (["slurmctld", "-D"], 6817),
            "sshd": ([_program("sshd"), "-D", "-e", "-f", self.folder / "sshd_config"], 22),
        }[name]
        self._start(name, "login", *command)
        self._wait_for(name, lambda: listens(port, self._login))

    def kill(self, name):
        """With SIGKILL, and sshd with its sessions.

        The controller saves its jobs up to 5 s late. It forgets newer ones, and gives out their ids again.
        """
        entry = self._daemons.pop(name)
        for process in psutil.Process(entry.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        entry.wait()

    def _configure(self, settings):
        for name in ("home", "hidden", "state"):
            (self.folder / name).mkdir()
        for name in ("host_key", "user_key"):
            self.run(_program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", self.folder / name)
        self.run(_program("mungekey"), "--create", "--keyfile", self.folder / "munge.key")
        # sshd starts a session in the home that is named here.
        others = re.sub(r"(?m)^root:.*\n", "", Path("/etc/passwd").read_text())
        (self.folder / "passwd").write_text(f"root:*:0:0:root:{self.home}:/bin/bash\n{others}")
        # slurmd fails if it is left to detect cgroups and none are mounted. This plugin is never used.
        (self.folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (self.folder / "gres.conf").write_text("Name=gpu File=/run/gpu[0-1]\n")
        (self.folder / "slurm.conf").write_text(self._slurm_conf(settings))
        (self.folder / "sshd_config").write_text(self._sshd_config())

    def _slurm_conf(self, settings):
        settings = {
            **_SETTINGS,
            "SlurmctldHost": f"login({self._login})",
            # A requeued job waits for its credential to expire. Slurm takes no less than 5 s.
            "AuthInfo": f"socket={self._munge_socket},cred_expire=5",
            "StateSaveLocation": f'"{self.folder}/state"',
            "SlurmctldLogFile": "/dev/null",  # or it would go to syslog, besides the output
            "SlurmdLogFile": f'"{self.folder}/%n-steps.log"',
            **settings,
        }
        lines = [f"{name}={value}" for name, value in settings.items()]
        for node in NODES:
            lines.append(
                f"NodeName={node} NodeAddr={self._hosts[node].address} CPUs=4 RealMemory=4000 Gres=gpu:2"
            )
        lines += [f"PartitionName={name} Nodes=ALL {options}" for name, options in _PARTITIONS.items()]
        return "\n".join(lines) + "\n"

    def _sshd_config(self):
        settings = {
            "ListenAddress": self._login,
            "HostKey": f'"{self.folder}/host_key"',
            "AuthorizedKeysFile": f'"{self.folder}/user_key.pub"',
            "AuthenticationMethods": "publickey",
            "StrictModes": "no",  # it refuses keys under /tmp
            "SetEnv": f'"SLURM_CONF={self.env["SLURM_CONF"]}"',
            "Subsystem": "sftp internal-sftp",
        }
        return "".join(f"{name} {value}\n" for name, value in settings.items())

    def _boot(self):
        for host in self._hosts.values():
            self._boot_host(host)
        files = [f"--key-file={self.folder}/munge.key", "--pid-file=/run/munge.pid", "--seed-file=/run/seed"]
        self._start("munge", "login", "munged", "-F", "--force", f"--socket={self._munge_socket}", *files)
        self._wait_for("munge", self._munge_socket.exists)
        self.start("controller")
        self.start("sshd")
        for node in NODES:
            self._start(node, node, "slurmd", "-D", "-N", node)
        for node in NODES:
            self._wait_for(node, lambda node=node: self.run("sinfo", "-hn", node, "-o%t").strip() == "idle")

    def _boot_host(self, host):
        hidden = self.hidden if host.name in NODES else ""
        first = ["bash", "-c", _BOOT, "init", self.folder / "passwd", hidden]
        command = host.command(
            "unshare", "--pid", "--fork", "--kill-child", "--mount-proc", *first, hide=["/run"]
        )
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        outer = self._stack.enter_context(subprocess.Popen(command, env={"PATH": _PATH}, **pipes))
        assert outer.stdout.readline() == b"up\n", f"{host.name} did not start"
        [self._first_processes[host.name]] = psutil.Process(outer.pid).children()
        # A fork of the test would keep the pipe open.
        self._stack.callback(_terminate, self._first_processes[host.name])

    def _start(self, name, host, program, *arguments):
        assert name not in self._daemons, f"The {name} has not been killed"
        enter = [
            "nsenter",
            f"--target={self._first_processes[host].pid}",
            "--net",
            "--uts",
            "--mount",
            "--pid",
        ]
        with (self.folder / f"{name}.log").open("ab") as log:
            self._daemons[name] = subprocess.Popen(
                [*enter, _program(program), *arguments],
                env={"PATH": _PATH, **self.env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _wait_for(self, name, condition):
        log, entry = self.folder / f"{name}.log", self._daemons[name]
        eventually(lambda: entry.poll() is not None or condition(), log.read_text, seconds=60, pause=0.05)
        assert entry.poll() is None, log.read_text()

    def _reap_daemons(self):
        for entry in self._daemons.values():
            entry.wait()


def _terminate(process):
    with suppress(psutil.NoSuchProcess):
        process.terminate()


def _program(name):
    path = shutil.which(name, path=_PATH)
    assert path, f"There is no {name}. Run scripts/install-test-tools.sh."
    return path


@contextmanager
def slurm_cluster(folder, **settings):
    """`settings` go into slurm.conf, as MinJobAge=2."""
    folder = Path(folder).absolute() / "slurm"
    folder.mkdir(parents=True)
    with ExitStack() as stack:
        net = stack.enter_context(network(folder, names=["login", *NODES]))
        # A socket's path has at most 107 bytes.
        sockets = stack.enter_context(tempfile.TemporaryDirectory(prefix="tests-munge-", dir="/tmp"))
        cluster = SlurmCluster(folder, net, Path(sockets, "socket"), stack)
        stack.callback(cluster._reap_daemons)
        cluster._configure(settings)
        cluster._boot()
        yield cluster
