"""The worker: `deepspeed launcher/run.py --spec job.json`. It also runs under torchrun, srun, mpirun or alone."""

import argparse
import os
import sys
import time
import traceback
from pathlib import Path

if not __package__:
    # Started as a script, Python searches this folder first, where "data" or "export" could hide a library.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from launcher.api import run_rank
from launcher.errors import JobError
from launcher.files import write_json
from launcher.spawn.environment import Place, launched_place
from launcher.spec import load_spec

HEAD_START_SECONDS = 1


def main() -> int:
    parser = argparse.ArgumentParser(description="Run one rank of a zerolora job.")
    parser.add_argument("--spec", required=True, help="the job's JSON or YAML file")
    parser.add_argument("--set", action="append", default=[], metavar="FIELD=VALUE", help="override a field")
    parser.add_argument("--restart", action="store_true", help="move an earlier run aside and start afresh")
    parser.add_argument("--error-file", type=Path, help=argparse.SUPPRESS)  # where `zerolora train` looks for the cause
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # the environment has it too
    arguments = parser.parse_args()

    place = None
    try:
        place = launched_place()
        spec = load_spec(arguments.spec, arguments.set)
        run_rank(spec, place or Place(), restart=arguments.restart, watch_parent=place is not None)
    except JobError as error:
        exit_code, message = error.exit_code, str(error)
        if place and place.rank and not arguments.error_file:
            # Rank 0 has the same message. A launcher would kill it in mid-sentence if another rank left first.
            time.sleep(HEAD_START_SECONDS)
            return exit_code
    except Exception:
        exit_code, message = 1, f"Rank {place.rank if place else 0} failed:\n{traceback.format_exc()}"
    else:
        return 0
    if arguments.error_file and arguments.error_file.parent.exists():
        write_json(arguments.error_file, {"exit_code": exit_code, "message": message, "time": time.time()})
    else:
        print(message, file=sys.stderr)
    return exit_code


if __name__ == "__main__":
    code = main()
    # Tearing down torch takes a second, and a thread that waits for a dead rank would never let the process end.
    if code:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)
