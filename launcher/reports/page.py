"""`report.html`: one file that needs no network, made from run folders alone."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from filelock import FileLock
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from launcher.errors import InputError
from launcher.files import drafting, read_json
from launcher.reports.charts import curve_charts, line_style, pruning_map, read_curves
from launcher.reports.metrics import is_overall
from launcher.reports.ranking import Sweep
from launcher.reports.run_folder import RunFolder
from launcher.reports.samples import read_samples
from launcher.reports.settings import public_settings
from launcher.reports.status import Status, duration, number
from launcher.spec.section import shown

PAGE = "report.html"
MARK = '<meta name="generator" content="zerolora">'

Table = list[list[str]]
"""Its first row is the header."""


@dataclass(frozen=True)
class Run:
    name: str
    folder: RunFolder
    status: Status
    settings: dict[str, Any]
    report: dict[str, Any]
    """Empty unless the run is finished."""

    @classmethod
    def read(cls, name: str, folder: RunFolder) -> Self:
        status = Status.of(folder)
        report = read_json(folder.report) if status.state == "finished" else {}
        return cls(name, folder, status, public_settings(folder), report)

    def summary(self) -> dict[str, str]:
        status, report = self.status, self.report
        facts = {
            "state": status.state,
            "model": Path(self.settings["model.name"]).name,
            "method": self.settings["method.type"],
            "steps": f"{status.step:,} of {status.steps:,}",
        }
        if report:
            share = report["trainable_parameters"] / report["total_parameters"]
            facts["trainable"] = f"{report['trainable_parameters']:,} ({100 * share:.3g}%)"
            facts["training time"] = duration(report["train_seconds"])
            facts["tokens/s"] = f"{report['tokens_per_second']:,.0f}"
            facts["peak memory"] = f"{report['peak_memory_bytes'] / 2**30:.1f} GiB"
        return facts

    def scores(self, wanted: Callable[[str], bool], *, before: bool = False) -> dict[str, str]:
        parts = {"": self.report.get("eval_before", {})} if before else {"": self.status.scores}
        parts |= {} if before else {" (test)": self.report.get("test", {})}
        return {
            f"{name}{suffix}: {metric}": number(value)
            for suffix, scores in parts.items()
            for name, own in scores.items()
            for metric, value in own.items()
            if wanted(metric)
        }


def _side_by_side(columns: dict[str, dict[str, str]]) -> Table:
    keys = dict.fromkeys(key for column in columns.values() for key in column)
    return [["", *columns], *([key, *(column.get(key, "") for column in columns.values())] for key in keys)]


def _turned(table: Table) -> Table:
    return [list(row) for row in zip(*table, strict=True)]


def _scores(runs: Sequence[Run], wanted: Callable[[str], bool]) -> Table:
    if len(runs) > 1:
        return _side_by_side({run.name: run.scores(wanted) for run in runs})
    [run] = runs
    columns = {
        "before": run.scores(wanted, before=True),
        f"step {run.status.scores_step or run.status.step}": run.scores(wanted),
    }
    return _side_by_side({name: column for name, column in columns.items() if column})


def _settings(runs: Sequence[Run]) -> tuple[Table, Table]:
    """Those that differ, and the others. Of a section that only some runs have, one field shows the difference."""
    header, *rows = _side_by_side(
        {run.name: {key: shown(value) for key, value in run.settings.items() if value is not None} for run in runs}
    )
    differing, others = [header], [["", "value"]]
    marked: set[str] = set()
    for key, *cells in rows:
        present = [cell for cell, run in zip(cells, runs, strict=True) if key in run.settings]
        values, is_partial, section = set(present), len(present) < len(runs), key.rpartition(".")[0]
        if len(values) > 1 or (is_partial and section not in marked):
            differing.append([key, *cells])
            marked |= {section} if is_partial or key.endswith(".type") else set()
        else:
            others.append([key, *values])
    return differing, others


def render(folders: Sequence[RunFolder], sweep: Sweep | None = None) -> str:
    paths = list(dict.fromkeys(folder.path.resolve() for folder in folders))
    root = os.path.commonpath([path.parent for path in paths])
    runs = [Run.read(str(path.relative_to(root)), RunFolder(path)) for path in paths]
    curves = [(run.name, read_curves(run.folder, run.report.get("eval_before", {}))) for run in runs]
    differing, common = _settings(runs)
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined
    )
    return environment.get_template("page.jinja").render(
        mark=MARK,
        plotly=get_plotlyjs(),
        title=sweep.folder.name if sweep else runs[0].name if len(runs) == 1 else f"{len(runs)} runs",
        runs=runs,
        styles=[line_style(index) for index in range(len(runs))],
        ranking=sweep.table() if sweep else [],
        summary=_turned(_side_by_side({run.name: run.summary() for run in runs})),
        training=list(curve_charts(curves, scores=False)),
        evaluation=list(curve_charts(curves, scores=True)),
        pruning=[pruning_map(run.name, run.report["pruning"]) for run in runs if run.report.get("pruning")],
        scores=_turned(_scores(runs, is_overall)),
        group_scores=_scores(runs, lambda metric: not is_overall(metric)),
        samples=[(run, found) for run in runs if (found := read_samples(run.folder, run.status.scores_step or 0))],
        differing=_turned(differing),
        common=common,
    )


def write_page(path: Path, folders: Sequence[RunFolder], sweep: Sweep | None = None) -> None:
    if path.exists():
        with path.open("rb") as earlier:
            if MARK.encode() not in earlier.read(200):
                raise InputError(f"{path} exists, and is not a zerolora report. Name another file with --to.")
    page = render(folders, sweep)
    with drafting(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")


def write_sweep_page(sweep: Sweep, path: Path | None = None) -> Path:
    with FileLock(sweep.folder / ".report.lock"):  # an array's tasks may end together
        if not (folders := sweep.started()):
            raise InputError(f"No run of {sweep.folder} has started yet, so there is nothing to report.")
        write_page(path := path or sweep.folder / PAGE, folders, sweep)
    return path
