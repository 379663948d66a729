"""One machine's side of an ssh launch. It answers on standard output, and stops its ranks if the connection ends."""

import json
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

if not __package__:  # started as a script, so that it is the launcher's own copy of the code
    sys.path[0] = str(Path(__file__).resolve().parents[2])

from launcher.errors import JobError
from launcher.spawn.environment import Place, free_port, local_rank_count, own_address, visible_gpus
from launcher.spawn.local import run_ranks
from launcher.spawn.signals import StopRequest, handling_stop_signals
from launcher.spawn.ssh import REPLY
from launcher.spawn.work import Work
from launcher.version import VERSION

LONGEST_MESSAGE = 20_000  # the reply must fit into a pipe that is read only after this process has ended


def _reply(values: dict[str, Any]) -> None:
    with suppress(OSError):
        os.write(sys.stdout.fileno(), f"{REPLY}{json.dumps(values)}\n".encode())


def _address() -> str:
    """The one at which the launcher reached this machine. Its name in the hostfile may be known only to ssh."""
    reached = os.environ.get("SSH_CONNECTION", "").split()[2:3]
    return reached[0] if reached and not reached[0].startswith(("127.", "::1")) else own_address()


def _follow_orders(stop: StopRequest) -> None:
    for line in sys.stdin:
        if json.loads(line) == "kill":  # as a second Ctrl-C
            stop.note(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
            return
        stop.note(signal.SIGTERM)
    stop.note(signal.SIGHUP)


def main() -> None:
    greeting = json.loads(sys.stdin.readline())
    os.environ.update(greeting["variables"])
    with suppress(OSError):  # the spec's paths are absolute
        os.chdir(greeting["folder"])
    try:
        slots = local_rank_count(greeting["slots"])
        _reply({"address": _address(), "port": free_port(greeting["port"]), "gpus": visible_gpus(), "version": VERSION})
    except JobError as error:
        _reply({"problem": str(error)})
        return
    if not isinstance(orders := json.loads(sys.stdin.readline() or "null"), dict):
        return
    places = [
        Place(orders["first_rank"] + n, local_rank=n, local_ranks=slots, **orders["meeting"]) for n in range(slots)
    ]
    stop = StopRequest()
    with suppress(KeyboardInterrupt), handling_stop_signals(stop.note):
        threading.Thread(target=_follow_orders, args=[stop], daemon=True).start()
        failure = run_ranks(places, Work(orders["arguments"]), stop)
        _reply({"failure": failure and vars(failure) | {"message": failure.message[-LONGEST_MESSAGE:]}})


if __name__ == "__main__":
    main()
    os._exit(0)  # the thread that reads standard input would hold up a normal exit
