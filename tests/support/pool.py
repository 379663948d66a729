"""Real ranks that stay up between jobs, as starting them costs more than a tiny job does."""

import json
import os
import select
import subprocess
import sys
import traceback
from pathlib import Path

from launcher.errors import JobError, error_for
from launcher.spawn.environment import Place, free_port

ROOT = Path(__file__).parents[2]
SECONDS_FOR_A_JOB = 120


class RankPool:
    def __init__(self, ranks):
        self.ranks, self.workers = ranks, []

    def train(self, spec, prepare=None):
        """`prepare` is `module:function`, a context manager that each rank enters around the job."""
        if not self.workers:
            port = free_port()
            self.workers = [
                subprocess.Popen(
                    [sys.executable, "-m", "tests.support.pool"],
                    env=os.environ | Place(rank, self.ranks, rank, self.ranks, port=port).variables(),
                    cwd=ROOT,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
                for rank in range(self.ranks)
            ]
        for worker in self.workers:
            print(json.dumps([spec, prepare]), file=worker.stdin, flush=True)
        outcomes = []
        for worker in self.workers:
            line = select.select([worker.stdout], [], [], SECONDS_FOR_A_JOB)[0] and worker.stdout.readline()
            outcomes.append(json.loads(line) if line else [None, "A rank hung or died."])
            if outcomes[-1][0] is None:
                self.close()
                raise RuntimeError(outcomes[-1][1])
        assert len({code for code, _ in outcomes}) == 1, f"The ranks ended differently: {outcomes}"
        if outcomes[0][0]:
            raise error_for(*outcomes[0])

    def close(self):
        for worker in self.workers:
            worker.kill()
            worker.communicate()
        self.workers = []


def serve():
    from contextlib import nullcontext
    from pkgutil import resolve_name

    from launcher import train

    replies, sys.stdout = sys.stdout, sys.stderr
    for line in sys.stdin:
        spec, prepare = json.loads(line)
        try:
            with resolve_name(prepare)(spec) if prepare else nullcontext():
                train(spec)
            outcome = [0, ""]
        except JobError as error:
            outcome = [error.exit_code, str(error)]
        except Exception:
            outcome = [None, traceback.format_exc()]
        print(json.dumps(outcome), file=replies, flush=True)


if __name__ == "__main__":
    serve()
