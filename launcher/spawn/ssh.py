"""Starting ranks on a hostfile's machines over ssh.

Each machine runs `launcher.spawn.node`, and gets its orders as JSON on standard input. DeepSpeed's own pdsh launch
would put paths and variables, tokens among them, into a shell command, and stop a job with `pkill` by name.
"""

import json
import os
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from launcher.errors import InputError, JobError
from launcher.reports.failure import Failure, first_cause
from launcher.spawn.hostfile import read_hostfile
from launcher.spawn.local import GRACE_SECONDS, POLL_SECONDS
from launcher.spawn.signals import StopRequest, handling_stop_signals
from launcher.spawn.work import Work, as_error
from launcher.spec.launch import LaunchSpec

REPLY = "zerolora-node: "  # a login script may print lines of its own
SSH = ["ssh", "-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=15", "-o", "ServerAliveInterval=30"]


class Node:
    """One machine, over one connection."""

    def __init__(self, host: str) -> None:
        self.host = host
        script = Path(__file__).with_name("node.py")
        try:
            self.process = subprocess.Popen(
                [*SSH, host, "exec " + shlex.join([sys.executable, str(script)])],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                errors="replace",
                process_group=0,  # or Ctrl-C would cut the connection before the ranks have saved
            )
        except FileNotFoundError:
            raise InputError("launch.hostfile needs the program ssh. Install an OpenSSH client.") from None

    def tell(self, message: Any) -> None:
        with suppress(OSError, ValueError):  # a machine that is gone shows when it is asked for a reply
            print(json.dumps(message), file=self.process.stdin, flush=True)

    def reply(self) -> dict[str, Any] | None:
        """None if the connection has ended."""
        lines = iter(self.process.stdout or ())
        return next((json.loads(line.partition(REPLY)[2]) for line in lines if REPLY in line), None)

    def ready(self) -> dict[str, Any]:
        """The reply to the first message, which has the machine check itself."""
        if not (reply := self.reply()):
            raise InputError(
                f"launch.hostfile: cannot start zerolora on {self.host}. Check that `ssh {self.host}` works without a "
                f"password, and that {sys.executable} is there too."
            )
        if reply.get("problem"):
            raise InputError(f"launch.hostfile: on {self.host}, {reply['problem']}")
        return reply

    def close(self) -> None:
        self.tell("kill")
        try:
            self.process.communicate(timeout=GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


def greet(node: Node, slots: int, launch: LaunchSpec, work: Work, *, first: bool) -> None:
    variables = work.for_other_machines(launch)
    node.tell({"folder": str(Path.cwd()), "variables": variables, "slots": slots, "port": first and launch.port})


def spawn_ssh(launch: LaunchSpec, work: Work) -> None:
    hosts, nodes, stop = read_hostfile(str(launch.hostfile)), [], StopRequest()
    try:
        for host, slots in hosts.items():
            nodes.append(Node(host))
            greet(nodes[-1], slots, launch, work, first=len(nodes) == 1)
        first, *_ = [node.ready() for node in nodes]
        address = launch.address or os.environ.get("MASTER_ADDR") or first["address"]
        with handling_stop_signals(stop.note):
            for node, first_rank in zip(nodes, accumulate([0, *hosts.values()]), strict=False):
                meeting = {"ranks": sum(hosts.values()), "address": address, "port": first["port"]}
                node.tell({"arguments": work.arguments, "first_rank": first_rank, "meeting": meeting})
            failures = _wait(nodes, stop)
    finally:
        for node in nodes:
            node.close()
    if failures:
        raise as_error(first_cause(failures))


def _wait(nodes: list[Node], stop: StopRequest) -> list[Failure]:
    running, failures, deadline = list(nodes), [], float("inf")
    while running and time.monotonic() < deadline:
        for node in [node for node in running if node.process.poll() is not None]:
            running.remove(node)
            reply = node.reply() or {"failure": vars(Failure(JobError.exit_code, "The connection was lost.", 0))}
            if reply["failure"]:
                failure = Failure(**reply["failure"])
                where = f"On {node.host}: " if failure.exit_code == JobError.exit_code else ""
                failures.append(replace(failure, message=where + failure.message))
                deadline = min(deadline, time.monotonic() + 2 * GRACE_SECONDS)
        if stop.take():
            for node in running:
                node.tell("stop")
        time.sleep(POLL_SECONDS)
    return failures
