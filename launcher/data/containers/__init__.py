"""Containers: the kinds of file that hold rows."""

from pathlib import Path

from launcher.data.containers.arrow import read_arrow, read_parquet
from launcher.data.containers.base import Container
from launcher.data.containers.json_rows import read_json_rows
from launcher.data.containers.plain import read_documents
from launcher.data.containers.tables import read_table

CONTAINERS: dict[str, Container] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), read_json_rows),
    **dict.fromkeys((".csv", ".tsv", ".tab"), read_table),
    **dict.fromkeys((".txt", ".text", ".md"), read_documents),
    ".parquet": read_parquet,
    ".arrow": read_arrow,
}


def container_of(path: Path) -> Container | None:
    return CONTAINERS.get(Path(path.name.lower().removesuffix(".gz")).suffix)
