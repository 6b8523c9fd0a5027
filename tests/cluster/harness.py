"""Several hosts on this machine, and Slurm on them.

Each host has namespaces of its own for its network, name, processes and mounts. The hosts reach only each other, and
all that runs on them ends with the process that made them.
"""

import os
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

PROGRAMS = ["unshare", "nsenter", "ip", "munged", "slurmctld", "slurmd", "sbatch"]
NEEDS = "root on Linux, and Debian's packages iproute2, munge, slurmctld, slurmd, slurm-client and python3-fusepy"
ADDRESSES = {"head": "10.77.0.1", "alpha": "10.77.0.2", "bravo": "10.77.0.3"}
NODES = ["alpha", "bravo"]
PATIENCE = 400
_INIT = "import signal, sys; signal.signal(signal.SIGCHLD, signal.SIG_IGN); print(flush=True); sys.stdin.read()"
_SLURM = """\
ClusterName=tests
SlurmctldHost=head
SlurmUser=root
AuthInfo=socket={etc}/munge.socket
StateSaveLocation={etc}/state
SlurmctldPidFile={etc}/slurmctld.pid
SlurmctldLogFile={etc}/slurmctld.log
SlurmdSpoolDir={etc}/spool-%n
SlurmdPidFile={etc}/slurmd-%n.pid
SlurmdLogFile={etc}/slurmd-%n.log
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
ReturnToService=2
KillWait=30
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=alpha,bravo CPUs=2
PartitionName=main Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


def is_possible():
    return sys.platform == "linux" and os.geteuid() == 0 and all(map(shutil.which, PROGRAMS))


def wait_for(condition, what, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.2)
    return result


class Host:
    def __init__(self, name, cluster):
        self.name, self._cluster = name, cluster
        namespaces = ["--net", "--uts", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
        self._holder = subprocess.Popen(
            ["unshare", *namespaces, sys.executable, "-S", "-c", _INIT], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._holder.stdout.readline()
        self.pid = psutil.Process(self._holder.pid).children()[0].pid
        self.shell(
            f"hostname {name}; ip link set lo up; mount --bind {cluster.etc}/hosts /etc/hosts; "
            f"mount -t tmpfs own {cluster.local}; mount -t tmpfs own /dev/shm; mkdir {cluster.local}/tmp"
        )

    def start(self, *words, cwd=None, stdout=subprocess.PIPE, **variables):
        """Start a command here. Its stdout and stderr come as one text."""
        return subprocess.Popen(
            ["nsenter", "-t", str(self.pid), "-n", "-u", "-m", "-p", "env", "-C", cwd or "/", *map(str, words)],
            env=self._cluster.environment() | {name: str(value) for name, value in variables.items()},
            stdin=subprocess.DEVNULL, stdout=stdout, stderr=subprocess.STDOUT, text=True,
        )  # fmt: skip

    def run(self, *words, **options):
        return finish(self.start(*words, **options))

    def shell(self, line):
        done = self.run("sh", "-ec", line)
        assert done.returncode == 0, done.stdout
        return done.stdout

    def path(self, path):
        """Return the name under which the test reaches a file as this host sees it."""
        return Path(f"/proc/{self.pid}/root{path}")

    def processes(self):
        """Return all that runs here, apart from Slurm's and munge's daemons."""
        here, found = os.readlink(f"/proc/{self.pid}/ns/pid"), []
        for one in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                is_daemon = one.pid == self.pid or one.name().startswith(("slurm", "munged"))
                if os.readlink(f"/proc/{one.pid}/ns/pid") == here and not is_daemon:
                    found.append(one)
        return found

    def kill(self):
        """End all that runs here at once. Parents go first, so that none can report a child's death."""
        for one in sorted(self.processes(), key=psutil.Process.create_time):
            with suppress(psutil.Error):
                one.kill()

    def close(self):
        self._holder.stdin.close()
        self._holder.wait()


def finish(process):
    output = process.communicate(timeout=PATIENCE)[0]
    return subprocess.CompletedProcess(process.args, process.returncode, output)


class Cluster:
    """`head` is the login node, and `alpha` and `bravo` train. Every path is shared, except those under `local`."""

    def __init__(self, folder):
        self.etc, self.local = folder / "etc", folder / "local"
        self.etc.mkdir()
        self.local.mkdir()
        names = "".join(f"{address} {name}\n" for name, address in ADDRESSES.items())
        (self.etc / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        self.head, self.alpha, self.bravo = self.hosts = [Host(name, self) for name in ADDRESSES]
        self.nodes, self._daemons = self.hosts[1:], []
        self.head.shell("ip link add eth0 type bridge")
        for node in self.nodes:
            ends = f"{node.name} netns {self.head.pid} type veth peer name eth0 netns {node.pid}"
            subprocess.run(["nsenter", "-t", str(self.head.pid), "-n", "ip", "link", "add", *ends.split()], check=True)
            self.head.shell(f"ip link set {node.name} master eth0 up")
        for host in self.hosts:
            host.shell(f"ip address add {ADDRESSES[host.name]}/24 dev eth0; ip link set eth0 up")

    def environment(self):
        return os.environ | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "SLURM_CONF": str(self.etc / "slurm.conf"),
            "TMPDIR": str(self.local / "tmp"),
            "HF_HUB_OFFLINE": "1",
        }

    def start_slurm(self):
        (self.etc / "slurm.conf").write_text(_SLURM.format(etc=self.etc))
        (self.etc / "munge.key").write_bytes(os.urandom(64))
        (self.etc / "munge.key").chmod(0o600)
        munge = [f"--{kind}-file={self.etc}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
        self._daemon(self.head, "munged", "-F", "-f", f"--socket={self.etc}/munge.socket", *munge)
        wait_for((self.etc / "munge.socket").exists, "munge")
        self._daemon(self.head, "slurmctld", "-D")
        for node in self.nodes:
            self._daemon(node, "slurmd", "-D", "-N", node.name)
        self._wait_until_idle()

    def _daemon(self, host, *words):
        self._daemons.append(host.start(*words, stdout=subprocess.DEVNULL))

    def _wait_until_idle(self):
        wait_for(lambda: self.head.run("sinfo", "-h", "-p", "main", "-o", "%t %D").stdout == "idle 2\n", "Slurm")

    def torchrun(self, *script, before=(), per_node=1, **options):
        """Start torchrun on both nodes without Slurm, and return the two processes. `before` is put in front of it."""
        launch = f"torchrun --nnodes 2 --nproc-per-node {per_node} --master-addr alpha --node-rank".split()
        return [node.start(*before, *launch, rank, *script, **options) for rank, node in enumerate(self.nodes)]

    def submit(self, script, folder, *flags, **variables):
        """Submit a batch script, given as a file or as shell lines, to both nodes from `folder`."""
        what = [script] if isinstance(script, Path) else ["--wrap", script]
        flags = ["--parsable", "--nodes=2", "--open-mode=append", "--output=slurm-%j.out", *flags]
        done = self.head.run("sbatch", *flags, *what, cwd=folder, **variables)
        assert done.returncode == 0, done.stdout
        return SlurmJob(self, done.stdout.strip(), folder)

    def reset(self):
        """End whatever a test has left running."""
        if (self.etc / "slurm.conf").exists():
            self.head.run("scancel", "--user=root")
        for host in self.hosts:
            host.kill()
            host.shell(f"cd {shlex.quote(str(self.local))}; find . -mindepth 1 -delete; mkdir tmp")
        if (self.etc / "slurm.conf").exists():
            self._wait_until_idle()

    def close(self):
        for host in self.hosts:
            host.close()
        for daemon in self._daemons:
            daemon.wait()


class SlurmJob:
    def __init__(self, cluster, number, folder):
        self._head, self.number, self._log = cluster.head, number, folder / f"slurm-{number}.out"

    @property
    def output(self):
        return self._log.read_text(errors="replace") if self._log.exists() else ""

    @property
    def state(self):
        return self._head.shell(f"squeue --noheader --states=all --jobs={self.number} --format=%T").strip()

    def wait(self):
        """Return Slurm's last word on the job, such as COMPLETED or FAILED."""
        wait_for(lambda: self.state not in ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING"), f"job {self.number}")
        return self.state
