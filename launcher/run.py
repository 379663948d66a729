"""The worker: `deepspeed launcher/run.py --spec job.json`. It also runs under torchrun, srun, mpirun or alone."""

import argparse
import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

if not __package__:
    # Started as a script, Python searches this folder first, where "data" or "export" could hide a library.
    sys.path[0] = str(Path(__file__).resolve().parents[1])

from launcher.api import run_rank
from launcher.errors import JobError
from launcher.files import write_json
from launcher.importing import own_process
from launcher.reports.failure import Failure
from launcher.spawn.environment import Place, launched_place, launcher_ids
from launcher.spawn.signals import StopRequest, handling_stop_signals
from launcher.spawn.work import SPEC_VARIABLE, Scoring
from launcher.spec import load_spec

HEAD_START_SECONDS = 1


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Run one rank of a zerolora job.")
    parser.add_argument("--spec", help="the job's JSON or YAML file")
    parser.add_argument("--set", action="append", default=[], metavar="FIELD=VALUE", help="override a field")
    parser.add_argument("--restart", action="store_true", help="move an earlier run aside and start afresh")
    parser.add_argument("--all-reduce", action="store_true", help="only check that the ranks reach each other")
    parser.add_argument("--error-file", type=Path, help=argparse.SUPPRESS)  # where our spawners look for the cause
    parser.add_argument("--scores-file", type=Path, help=argparse.SUPPRESS)  # score, and do not train
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # the environment has it too
    arguments = parser.parse_args()
    if not (arguments.spec or arguments.all_reduce or SPEC_VARIABLE in os.environ):
        parser.error("--spec is required")
    return arguments


def work(arguments: argparse.Namespace, stop: StopRequest) -> tuple[Failure | None, bool]:
    """The failure, and whether another rank is sure to have the same one to show."""
    place, joined = Place(), False
    try:
        place = launched_place() or place
        if arguments.all_reduce:
            from launcher.engine.ranks import check_all_reduce

            check_all_reduce(place)
        elif arguments.scores_file:
            with stop.interruptible():
                from launcher.scoring import score

                scores = score(Scoring(**json.loads(os.environ[SPEC_VARIABLE])), place)
            if place.rank == 0:
                write_json(arguments.scores_file, scores)
        else:
            spec = load_spec(arguments.spec or json.loads(os.environ[SPEC_VARIABLE]), arguments.set)
            joined = True
            run_rank(spec, place, stop, restart=arguments.restart)
    except JobError as error:
        return Failure.of(error, place.rank), error.on_all_ranks and bool(place.rank if joined else place.local_rank)
    except KeyboardInterrupt as error:
        return Failure.of(error, place.rank), bool(place.rank)
    except Exception as error:
        return Failure.of(error, place.rank), False
    return None, False


def main() -> None:
    own_process()
    arguments, stop = parse_arguments(), StopRequest(launcher_ids())
    with handling_stop_signals(stop.note):  # to the very end, as a launcher signals the others when one rank leaves
        failure, is_repeat = work(arguments, stop)
        with suppress(OSError):  # the launcher, and its terminal with it, may be gone
            if failure and arguments.error_file:
                arguments.error_file.write_text(json.dumps(vars(failure)))
            elif is_repeat:
                time.sleep(HEAD_START_SECONDS)  # a launcher would kill the rank that is showing it
            elif failure:
                print(failure.message, file=sys.stderr)
            sys.stdout.flush()
            sys.stderr.flush()
        # Tearing down torch takes a second, and a thread that waits for a dead rank would never let the process end.
        os._exit(failure.exit_code if failure else 0)


if __name__ == "__main__":
    main()
