"""The report, in a real browser."""

import json
from statistics import fmean

import pytest

from launcher.reports.charts import MOST_POINTS, read_curves
from launcher.reports.run_folder import RunFolder
from tests.support import faults, oracle, tiny
from tests.support.browser import chromium, open_page

MARKUP = '</script><script>window.ran = 1</script><img src="x.png" onerror="window.ran = 1"><!--'
NAME = '<a href="x">a<b>&amp;<script>'
CHARTS = """return Object.fromEntries([...document.querySelectorAll("figure")].map(figure => [
    figure.querySelector("figcaption").textContent,
    {data: figure.querySelector(".chart").data, drawn: figure.querySelectorAll("path.js-line, .hm image").length,
     text: figure.querySelector(".chart").textContent},
]))"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


def table(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(row => [...row.cells].map(c => c.textContent))"
    return browser.execute_script(script, f"{selector} tr")


def test_a_runs_charts_are_drawn_and_its_data_stays_text(jobs, zerolora, browser, tmp_path):
    rows = [{"prompt": f"{MARKUP} {n}:", "completion": f" {MARKUP}", "task": NAME} for n in range(2)]
    spec = jobs.spec(
        data={"eval": {"path": jobs.data(rows), "name": NAME}},
        train={"max_steps": 4},
        evaluate={"every_steps": 2, "metrics": ["exact_match"], "max_new_tokens": 3},
        launch={"slurm": {"setup": ["export KEY=secret-value"]}},
        output_dir=str(tmp_path / NAME),
    )
    run = jobs.run(spec)
    assert zerolora("report", run).returncode == 0
    open_page(browser, run / "report.html")
    charts, lines = browser.execute_script(CHARTS), oracle.metrics(run)
    assert all(chart["drawn"] == 1 for chart in charts.values())
    keys = {"Loss": "train/loss", "Learning rate": "train/lr", "Gradient norm": "train/grad_norm"}
    for title, key in (keys | {"Tokens a second": "perf/tokens_per_second"}).items():
        assert charts[title]["data"][0]["y"] == [line[key] for line in lines]
    [curve], before = charts[f"{NAME}: loss"]["data"], json.loads((run / "run_report.json").read_text())["eval_before"]
    assert curve["x"] == [0, 2, 4]
    assert curve["y"] == [before[NAME]["loss"], *(line[f"eval/{NAME}/loss"] for line in lines[1::2])]

    first, last = (json.loads(next((run / "predictions" / f"step-{n}.jsonl").open())) for n in (0, 4))
    assert MARKUP in last["prompt"]
    assert MARKUP in last["references"][0]
    expected = [NAME, last["prompt"], first["prediction"], last["prediction"], last["references"][0]]
    assert table(browser, ".samples")[1] == [text.replace("\0", "") for text in expected]
    browser.execute_script("Plotly.Fx.hover(document.querySelector('.chart'), [{curveNumber: 0, pointNumber: 1}])")
    assert browser.execute_script("return [window.ran, document.querySelectorAll('img, a').length]") == [None, 0]
    assert browser.title.startswith(NAME)
    assert "secret-value" not in (run / "report.html").read_text()


def test_the_defaults_of_a_section_that_some_runs_lack_do_not_bury_what_differs(jobs, zerolora, browser, tmp_path):
    spec, page = jobs.spec(train={"max_steps": 6}), tmp_path / "report.html"
    changes = [{"method": {"type": "ia3"}}, {"prune": {"sparsity": 0.3}, "data": {"max_length": 99}}]
    runs = [jobs.run(jobs.elsewhere(spec, **change)) for change in changes]
    assert zerolora("report", *runs, "--to", page).returncode == 0
    open_page(browser, page)
    assert sorted(table(browser, "#differing")[0]) == ["", "data.max_length", "method.type", "prune.sparsity"]


def test_several_runs_are_overlaid_beside_the_settings_that_differ(jobs, zerolora, browser, tmp_path, monkeypatch):
    spec = jobs.spec(output_dir=str(tmp_path / "a" / "run"))
    other = jobs.changed(spec, optimizer={"lr": 0.01}, output_dir=str(tmp_path / NAME / "run"))
    with faults.after_step(3, lambda: 1 / 0), pytest.raises(ZeroDivisionError):
        jobs.run(other)
    monkeypatch.chdir(tmp_path)
    assert zerolora("report", jobs.run(spec), other["output_dir"]).returncode == 0
    open_page(browser, tmp_path / "report.html")
    assert table(browser, "#differing") == [["", "optimizer.lr"], ["a/run", "0.001"], [f"{NAME}/run", "0.01"]]
    assert [row[1] for row in table(browser, "#summary")] == ["state", "finished", "failed"]
    assert "ZeroDivisionError" in browser.find_element("css selector", ".cause").text
    assert browser.execute_script(CHARTS)["Loss"]["drawn"] == 2
    browser.execute_script("Plotly.Fx.hover(document.querySelector('.chart'), [{curveNumber: 1, pointNumber: 1}])")
    assert f"{NAME}/run" in browser.execute_script(CHARTS)["Loss"]["text"]
    browser.find_element("css selector", "#legend input").click()
    assert browser.execute_script(CHARTS)["Loss"]["drawn"] == 1


def test_the_pruning_map_and_scores_by_group(jobs, zerolora, browser):
    run = jobs.run(jobs.spec(data={"eval": {"path": jobs.data(tiny.make_rows(2)), "name": "x"}}))
    parts = {"heads": {"kept": 5, "total": 12}, "ffn": {"kept": 0, "total": 3072}}
    layers = [{"name": "encoder.0", **parts}, {"name": "decoder.0", **parts, "cross_heads": {"kept": 3, "total": 12}}]
    report = json.loads((run / "run_report.json").read_text())
    report["pruning"] = {"sparsity": 0.6, "shape": "free", "hidden": {"kept": 704, "total": 768}, "layers": layers}
    report["eval"]["x"]["loss_for_segment_1"] = 2.5
    (run / "run_report.json").write_text(json.dumps(report))
    more = {"prune/sparsity": 0.6, "train/distill": 1.0, "eval/x/loss_for_segment_1": 2.5}
    (run / "metrics.jsonl").write_text("".join(json.dumps(line | more) + "\n" for line in oracle.metrics(run)))
    assert zerolora("report", run).returncode == 0
    open_page(browser, run / "report.html")
    charts = browser.execute_script(CHARTS)
    pruned = charts[f"{run.name}: sparsity 60%, hidden width 704 of 768"]
    assert (pruned["drawn"], pruned["data"][0]["z"]) == (1, [[5 / 12, 5 / 12], [None, 0.25], [0, 0]])
    assert "0/3072" in pruned["text"]
    assert {"prune/sparsity", "train/distill"} <= charts.keys()
    assert not any("_for_" in title for title in charts)
    assert table(browser, "#group-scores")[1:] == [["x: loss_for_segment_1", "2.5000"]]


def test_a_long_curve_keeps_its_means_and_its_spikes(tmp_path):
    steps = range(1, 10 * MOST_POINTS + 1)
    lines = ({"step": n, "train/loss": None if n < 13 else n, "train/grad_norm": 99 * (n == 55)} for n in steps)
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    curves = read_curves(RunFolder(tmp_path), {})
    assert curves["train/loss"][0] == list(steps[9::10])
    assert curves["train/loss"][1][:3] == [None, fmean(range(13, 21)), fmean(range(21, 31))]
    assert max(curves["train/grad_norm"][1]) == 99


def test_only_a_report_is_replaced(jobs, zerolora, tmp_path):
    run, mine = jobs.run(jobs.spec()), tmp_path / "mine.html"
    mine.write_text("mine")
    assert [zerolora("report", run, *to).returncode for to in ([], [], ["--to", mine])] == [0, 0, 2]
    assert mine.read_text() == "mine"


def test_a_set_has_curves_whatever_its_name_and_groups_have_none(tmp_path):
    line = {"step": 1, "eval/rows_for_dev/loss": 1, "eval/x/f1_for_cats": 1, "eval/x/substep_0-avg-nll": 1}
    (tmp_path / "metrics.jsonl").write_text(json.dumps(line) + "\n")
    assert list(read_curves(RunFolder(tmp_path), {})) == ["eval/rows_for_dev/loss"]
