import random
import signal

from launcher.reports.run_folder import RunFolder, checkpoint_step
from tests.support import oracle, tiny
from tests.support.forked import run_forked
from tests.support.processes import steps_logged

INTERVAL = 2


def test_30_kills_on_changing_layouts_each_lose_one_interval_at_most(jobs):
    spec = jobs.spec(
        rows=tiny.make_rows(50),
        optimizer={"lr": 2e-4},
        schedule={"type": "cosine", "warmup": 3},
        train={"max_steps": 100, "shuffle": True},
        checkpoint={"every_steps": INTERVAL},
    )
    rng, folder = random.Random(0), RunFolder(spec["output_dir"])
    layouts, layout, saved, cut_saves = [(s, r) for s in range(4) for r in (1, 2, 3)], None, 0, 0
    for number in range(30):
        stage, ranks = layout = rng.choice([other for other in layouts if other != layout])
        # Never so far ahead that the run could end before the last kill.
        step = min(saved + rng.randint(1, 4), max(saved + 1, 3 * number))
        kill = {
            "rank": rng.randrange(ranks),
            "step": step,
            "seconds": rng.uniform(0, 0.015),
            "in_a_save": number % 3 == 0,
        }
        assert run_forked(jobs.changed(spec, stage), ranks, kill)[kill["rank"]] == -signal.SIGKILL
        saved = max(map(checkpoint_step, folder.checkpoint_folders()), default=0)
        assert steps_logged(spec) - saved <= INTERVAL
        cut_saves += any(folder.checkpoints.glob(".step-*"))
    assert cut_saves
    assert saved > 20

    run = jobs.run(spec)
    assert [line["step"] for line in oracle.metrics(run)] == list(range(1, 101))
    oracle.assert_same_result(run, jobs.run(jobs.elsewhere(spec)), 1e-5)
