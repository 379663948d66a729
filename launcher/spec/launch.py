"""The `launch` section."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from launcher.spec.section import AbsolutePath, Count, Names, Natural, Positive, Section

OneLine = Annotated[str, Field(pattern=r"^[^\x00-\x1f]+$")]
# The script sets these itself, and a second value would break the launch or the warning before the time limit.
_OUR_DIRECTIVES = r"--(nodes|ntasks.*?|time|signal|(no-)?requeue|open-mode|wrap|gpus-per-task|gpu-bind)(=| |$)|-[Nnt]"


def time_limit_seconds(limit: str) -> int:
    """As sbatch reads it: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limit.strip())
    if not match:
        raise ValueError('needs minutes, or a time such as "12:00:00" or "2-00:00:00"')
    parts = [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(parts) == 3 else (60, 1)
    return 86400 * int(match[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))


class SlurmSpec(Section):
    nodes: Count = 1
    """Machines to ask for."""
    gpus_per_node: Natural = 1
    """One rank runs on each. With 0, each node runs `launch.nproc` ranks on its CPU."""
    cpus_per_task: Count | None = None
    """Cores for each rank. By default, the site's."""
    time: str = "4:00:00"
    """The limit for one start. A run that needs longer continues in the next."""
    partition: OneLine | None = None
    """The partition."""
    account: OneLine | None = None
    """The account to charge."""
    name: OneLine | None = None
    """The job's name. By default, the run folder's."""
    setup: Names = []
    """Shell lines to run first, such as `module load cuda`."""
    directives: Names = []
    """Further sbatch options, such as `--qos=high`."""
    requeue: bool = True
    """Continue in the same job. If false, or if the site refuses, a new job follows each one."""
    warning_seconds: Annotated[Count, Field(lt=2**16)] | None = None
    """How long before the limit the job saves. By default 300, or 900 for full tuning, and at most half the limit."""

    @field_validator("time", mode="before")
    @classmethod
    def _a_time(cls, limit: Any) -> str:
        if not time_limit_seconds(str(limit)):
            raise ValueError("needs to be longer than zero")
        return str(limit).strip()

    @field_validator("directives")
    @classmethod
    def _options(cls, directives: list[str]) -> list[str]:
        options = [directive.strip().removeprefix("#SBATCH").strip() for directive in directives]
        for option in options:
            if not re.fullmatch(r"-[^\x00-\x1f]+", option):
                raise ValueError(f"{option!r} is not an sbatch option on one line, such as --qos=high")
            if re.match(_OUR_DIRECTIVES, option):
                raise ValueError(f"{option} would clash with what the other fields of launch.slurm set. Use those")
        return options

    @model_validator(mode="after")
    def _warned_in_time(self) -> Self:
        if (self.warning_seconds or 0) >= time_limit_seconds(self.time):
            raise ValueError("warning_seconds is not shorter than time, so the job would stop at once")
        return self


class LaunchSpec(Section):
    nproc: Literal["auto"] | Count = "auto"
    """Ranks on this machine. `auto` is one for each visible GPU, or one on a CPU."""
    hostfile: AbsolutePath | None = None
    """A file with a line `host slots=N` for each machine."""
    launcher: Literal["ssh", "mpi"] = "ssh"
    """What starts the ranks on a hostfile's machines. `mpi` also works without a hostfile."""
    address: OneLine | None = None
    """Where the other machines reach the first. By default `MASTER_ADDR`, or one that is found."""
    port: Annotated[Count, Field(lt=2**16)] | None = None
    """The port on which ranks meet. By default, a free one."""
    forward: Names = []
    """Further environment variables to pass to other machines, beside those of NCCL, gloo and Hugging Face."""
    timeout_minutes: Positive = 30
    """A job of several ranks in which no step ends for this long is ended, with each rank's stack."""
    slurm: SlurmSpec = Field(default_factory=SlurmSpec)

    @property
    def spawner(self) -> str:
        return self.launcher if self.hostfile or self.launcher == "mpi" else "local"

    @property
    def slurm_ranks(self) -> int:
        return self.slurm.nodes * (self.slurm.gpus_per_node or (1 if self.nproc == "auto" else self.nproc))
