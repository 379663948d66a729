"""MLflow."""

import os
import re
from collections.abc import Sequence
from typing import Any

from launcher.errors import InputError
from launcher.reports.status import State
from launcher.reports.trackers.base import Point, TrackedRun, Tracker
from launcher.spec.section import shown
from launcher.spec.trackers import MlflowSpec

STATUSES = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
LONGEST_NAME, LONGEST_VALUE = 250, 6000


def _name(name: str) -> str:
    """MLflow refuses a whole batch for one name with other characters, or one that is not a plain path."""
    parts = re.sub(r"[^/\w.\- ]", "_", name)[:LONGEST_NAME].split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)


class Mlflow(Tracker):
    def __init__(self, spec: MlflowSpec, run: TrackedRun) -> None:
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"  # which goes to its makers, whatever the server
        os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"  # its own take minutes, and the follower tries again
        from mlflow import MlflowClient

        self._client = client = MlflowClient(spec.uri)
        known = client.get_experiment_by_name(spec.experiment)
        experiment = known.experiment_id if known else client.create_experiment(spec.experiment)
        # It is not there if it has been deleted, or if MLFLOW_TRACKING_URI now names another server.
        if run.id and client.search_runs([experiment], f"attributes.run_id = '{run.id}'"):
            self.id = run.id
            client.update_run(self.id, status="RUNNING")
        else:
            self.id = client.create_run(experiment, run_name=run.name).info.run_id

    @classmethod
    def check(cls, spec: MlflowSpec) -> None:
        super().check(spec)
        if not (spec.uri or os.environ.get("MLFLOW_TRACKING_URI")):
            raise InputError('trackers: mlflow needs a server. Give it a "uri", or set MLFLOW_TRACKING_URI.')

    def describe(self, settings: dict[str, Any]) -> None:
        from mlflow.entities import Param, RunTag

        texts = {_name(name): shown(value)[:LONGEST_VALUE] for name, value in settings.items()}
        # A parameter can never change, so a resumed job's new values become tags.
        first = self._client.get_run(self.id).data.params
        self._client.log_batch(
            self.id,
            params=[Param(name, text) for name, text in texts.items() if name not in first],
            tags=[RunTag(name, text) for name, text in texts.items() if first.get(name, text) != text],
        )

    def log(self, points: Sequence[Point]) -> None:
        from mlflow.entities import Metric

        metrics = [
            Metric(_name(name), value, int(1000 * point.unix_time), point.step)
            for point in points
            for name, value in point.values.items()
        ]
        self._client.log_batch(self.id, metrics)

    def finish(self, state: State) -> None:
        self._client.set_terminated(self.id, STATUSES[state])
