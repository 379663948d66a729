"""Reading a hostfile."""

import re
from pathlib import Path

from launcher.errors import InputError
from launcher.spec.settings import read_typed

MOST_SLOTS = 1024
# No name starts with a dash, so none can pass for an option of ssh.
_LINE = re.compile(r"(?P<host>\w[\w.:@-]*)\s+slots\s*=\s*(?P<slots>\d{1,9})(\s+max[-_]slots\s*=\s*\d+)?", re.IGNORECASE)


def read_hostfile(path: str) -> dict[str, int]:
    """Each machine's number of ranks, in the file's order."""
    hosts: dict[str, int] = {}
    for number, line in enumerate(read_typed(Path(path)).split("\n"), 1):
        if not (text := line.partition("#")[0].strip()):
            continue
        match = _LINE.fullmatch(text)
        if not match or not 1 <= int(match["slots"]) <= MOST_SLOTS:
            raise InputError(
                f'{path}, line {number}: cannot read "{text[:80]}". Write a name and 1 to {MOST_SLOTS} ranks, as in '
                '"node-1 slots=8".'
            )
        if match["host"].lower() in map(str.lower, hosts):
            raise InputError(f"{path}, line {number}: {match['host']} is listed twice. Keep one line for each machine.")
        hosts[match["host"]] = int(match["slots"])
    if not hosts:
        raise InputError(f'{path} lists no machine. Write a line such as "node-1 slots=8" for each.')
    return hosts
