"""Real ranks that start in a moment, by forking a server that has done the imports."""

import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

from launcher.spawn.environment import Place, free_port

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["launcher.job", "deepspeed", "transformers.models.llama.modeling_llama"])


def _rank(spec, place, kill):
    from launcher import train
    from tests.support.faults import after_step

    def die():
        if kill["in_a_save"]:
            while not any(Path(spec["output_dir"], "checkpoints").glob(".step-*/*")):
                time.sleep(0.0002)
        else:
            time.sleep(kill["seconds"])
        os.kill(os.getpid(), signal.SIGKILL)

    os.environ.update(place.variables())
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    mine = kill and kill["rank"] == place.rank
    with after_step(kill["step"] if mine else -1, threading.Thread(target=die, daemon=True).start):
        train(spec)
    os._exit(0)


def run_forked(spec, ranks, kill=None):
    """Returns the exit codes. As soon as one rank has been killed, the others are too."""
    port = free_port()
    workers = [
        _CONTEXT.Process(target=_rank, args=(spec, Place(n, ranks, n, ranks, port=port), kill)) for n in range(ranks)
    ]
    for worker in workers:
        worker.start()
    try:
        for worker in [workers[kill["rank"]]] if kill else workers:
            worker.join(120)
    finally:
        for worker in workers:
            worker.kill()
            worker.join()
    return [worker.exitcode for worker in workers]
