import json
from pathlib import Path

import pytest

from tests.support import oracle
from tests.support.hub import serving
from tests.support.pool import ROOT
from tests.support.sites import slurm_cluster, two_hosts


@pytest.fixture(scope="session")
def hosts():
    with two_hosts() as site:
        yield site


@pytest.fixture(scope="session")
def cluster():
    with slurm_cluster() as site:
        yield site


@pytest.fixture
def awkward(tmp_path):
    """A folder whose name a shell, ssh or sbatch would act on."""
    folder = tmp_path / 'it\'s 100%j "my" $(touch hacked) `touch hacked`; dir'
    folder.mkdir()
    yield folder
    assert not [*tmp_path.rglob("hacked"), *ROOT.glob("hacked"), *Path.home().glob("hacked")]


@pytest.fixture
def prepared(jobs, program, model_folder):
    """A spec that names a hub model, after `zerolora prepare`. The hub is gone again."""
    spec = jobs.spec(model={"name": "tiny/llama"})
    with serving(model_folder("llama")) as env:
        preparing = program("zerolora", "prepare", jobs.file(spec), env=env)
        assert preparing.wait() == 0, preparing.stdout.read()
    return spec


@pytest.fixture
def assert_as_one_rank(jobs, model_folder):
    def check(spec, ranks=2):
        alone = jobs.run(jobs.elsewhere(spec, model={"name": model_folder("llama")}) | {"launch": {}})
        oracle.assert_curve(
            spec["output_dir"], [(m["train/loss"], m["train/grad_norm"]) for m in oracle.metrics(alone)]
        )
        oracle.assert_same_result(spec["output_dir"], alone, 1e-5)
        assert json.loads(Path(spec["output_dir"], "run_report.json").read_text())["ranks"] == ranks

    return check


@pytest.fixture(autouse=True)
def no_ranks_left(request):
    sites = [request.getfixturevalue(name) for name in ("hosts", "cluster") if name in request.fixturenames]
    yield
    for site in sites:
        site.end_jobs()
