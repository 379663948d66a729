"""Two hosts with sshd, and a SLURM cluster of two nodes, each in network namespaces of its own.

They need root, and Debian's iproute2, openssh-server, pdsh, openmpi-bin, slurmctld, slurmd, slurm-client and munge.
The namespaces have no route to anything else.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.pool import ROOT
from tests.support.processes import wait_for

ADDRESSES = ["10.77.0.1", "10.77.0.2"]


def sh(command):
    subprocess.run(shlex.split(command), check=True)


@dataclass
class Site:
    """Where commands are typed: the first host, or the login node."""

    namespaces: list[str]
    folder: Path
    env: dict[str, str]

    def start(self, program, *arguments, host=0, env=None, **options):
        own = Path(sys.executable).with_name(program)
        command = ["ip", "netns", "exec", self.namespaces[host], own if own.exists() else program, *arguments]
        options = {"cwd": ROOT, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
        return subprocess.Popen(list(map(str, command)), env=os.environ | self.env | (env or {}), **options)

    def end_jobs(self):
        """After a failed test, so that its ranks do not disturb the next."""
        for rank in self.ranks():
            with suppress(psutil.NoSuchProcess):
                rank.kill()

    def run(self, *command, expected=0, **options):
        process = self.start(*command, **options)
        output = process.communicate(timeout=180)[0]
        assert process.returncode == expected, output
        return output

    def processes(self):
        """All that run in these namespaces, and so all that were started from here."""
        found = []
        for namespace in self.namespaces:
            for pid in subprocess.check_output(["ip", "netns", "pids", namespace]).split():
                with suppress(psutil.NoSuchProcess):
                    found.append(psutil.Process(int(pid)))
        return found

    def ranks(self):
        found = []
        for process in self.processes():
            with suppress(psutil.Error):
                found += [process] * any(word.endswith("run.py") for word in process.cmdline()[1:3])
        return found


def make_site(stack, names):
    assert os.geteuid() == 0, "the cluster tests need root"
    folder = Path(tempfile.mkdtemp(prefix="zl-"))  # short, as it holds sockets
    folder.chmod(0o755)
    stack.callback(shutil.rmtree, folder)
    site = Site([f"zl{os.getpid()}{name}" for name in names], folder, {})
    for namespace in site.namespaces:
        sh(f"ip netns add {namespace}")
        stack.callback(sh, f"ip netns del {namespace}")
        sh(f"ip -n {namespace} link set lo up")

    def end_processes():
        for process in (processes := site.processes()):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, 5)

    stack.callback(end_processes)
    return site


def daemon(site, *command, **options):
    site.start(*command, stdout=(site.folder / "daemons.log").open("a"), **options)


@contextmanager
def two_hosts():
    with ExitStack() as stack:
        site = make_site(stack, ["h1", "h2"])
        folder, (first, second) = site.folder, site.namespaces
        sh(f"ip -n {first} link add eth0 type veth peer name eth0 netns {second}")
        for key in ("key", "hostkey"):
            sh(f"ssh-keygen -q -t ed25519 -N '' -f {folder / key}")
        (folder / "known").write_text(f"{','.join(ADDRESSES)} {(folder / 'hostkey.pub').read_text()}")
        (folder / "hostfile").write_text("".join(f"{address} slots=1\n" for address in ADDRESSES))
        (folder / "private").mkdir()
        (folder / "bin").mkdir()
        options = f"-F none -i {folder}/key -o UserKnownHostsFile={folder}/known"
        (folder / "bin" / "ssh").write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} {options} "$@"\n')
        (folder / "bin" / "ssh").chmod(0o755)
        site.env["PATH"] = f"{folder / 'bin'}:{os.environ['PATH']}"
        Path("/run/sshd").mkdir(exist_ok=True)
        for host, (namespace, address) in enumerate(zip(site.namespaces, ADDRESSES, strict=True)):
            sh(f"ip -n {namespace} addr add {address}/24 dev eth0")
            sh(f"ip -n {namespace} link set eth0 up")
            # Each host has a name of its own, and a folder that the other cannot see.
            setup = f"hostname h{host + 1}; mount -t tmpfs none {folder}/private"
            sshd = f"/usr/sbin/sshd -D -f /dev/null -h {folder}/hostkey -o AuthorizedKeysFile={folder}/key.pub"
            sshd += f" -o StrictModes=no -o PidFile=none -o SetEnv=HF_HOME={os.environ['HF_HOME']}"
            daemon(site, "unshare", "--uts", "--mount", "sh", "-c", f"{setup}; exec {sshd}", host=host)
        for address in ADDRESSES:
            wait_for(lambda address=address: site.start("ssh", address, "true").wait() == 0, 20)
        yield site


@contextmanager
def slurm_cluster():
    with ExitStack() as stack:
        site = make_site(stack, ["sl"])
        folder, [namespace] = site.folder, site.namespaces
        sh(f"ip -n {namespace} link add v0 type veth peer name v1")  # name lookups fail with only a loopback
        sh(f"ip -n {namespace} addr add 10.78.0.1/24 dev v0")
        for device in ("v0", "v1"):
            sh(f"ip -n {namespace} link set {device} up")
        for name in ("state", "n1", "n2"):
            (folder / name).mkdir()
        settings = {
            "ClusterName": "test",
            "SlurmctldHost": "localhost",
            "SlurmUser": "root",
            "AuthInfo": f"socket={folder}/munge.sock,cred_expire=5",  # a requeued job waits that long
            "StateSaveLocation": folder / "state",
            "SlurmctldPidFile": folder / "ctld.pid",
            "SlurmdSpoolDir": folder / "%n",
            "SlurmdPidFile": folder / "%n.pid",
            "ProctrackType": "proctrack/linuxproc",
            "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
        }
        nodes = [f"NodeName=n{n} NodeHostname=localhost Port=1700{n} CPUs=1" for n in (1, 2)]
        lines = [
            *(f"{key}={value}" for key, value in settings.items()),
            *nodes,
            "PartitionName=p Nodes=n1,n2 Default=YES",
        ]
        (folder / "slurm.conf").write_text("\n".join(lines) + "\n")
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        site.env["SLURM_CONF"] = str(folder / "slurm.conf")
        sh(f"mungekey -c -k {folder}/munge.key")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        daemon(site, "munged", "-F", "-f", "-S", folder / "munge.sock", *files)
        wait_for((folder / "munge.sock").exists, 10)
        daemon(site, "slurmctld", "-D")
        for node in ("n1", "n2"):
            daemon(site, "slurmd", "-D", "-N", node)
        wait_for(lambda: site.start("sinfo", "-h", "-o", "%D %T").communicate()[0].strip() == "2 idle", 60)
        yield site
