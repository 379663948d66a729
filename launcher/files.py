"""Writes that appear whole or not at all, and checksums."""

import glob
import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import xxhash

from launcher.errors import InputError


def cache_folder(name: str) -> Path:
    """One of our caches. They all live under HF_HOME, which is what clusters point at shared storage."""
    default = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")) / "huggingface"
    return Path(os.environ.get("HF_HOME", default)).expanduser() / "zerolora" / name


def matching_paths(pattern: str) -> list[Path]:
    """What a glob matches. Only `*` and `?` are wild, as brackets are common in names."""
    return sorted(map(Path, glob.iglob(pattern.replace("[", "[[]"), recursive=True)))  # noqa: PTH207


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def json_digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def draft_of(path: Path) -> Path:
    """Where `path` is written until it is whole."""
    return path.with_name(f".{path.name}.draft")


def publish(path: Path) -> None:
    """Put the draft of a file or folder in its place. What was there stays until the draft is on the disk."""
    draft, previous = draft_of(path), path.with_name(f".{path.name}.previous")
    for entry in [*draft.rglob("*"), draft]:
        sync(entry)
    if path.is_dir():
        remove(previous)
        path.rename(previous)
    draft.replace(path)
    sync(path.parent)
    remove(previous)


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Yield a free path to write to, and publish it as `path` unless the block raises."""
    draft = draft_of(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    remove(draft)
    try:
        yield draft
        publish(path)
    finally:
        remove(draft)


def write_json(path: Path, value: Any) -> None:
    with drafting(path) as draft:
        draft.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def write_json_once(path: Path, value: Any) -> None:
    """For a cache that several processes may fill at the same time, each with the same value."""
    own = path.with_name(f".{path.name}.{secrets.token_hex(8)}")
    write_json(own, value)
    own.replace(path)


def read_json(path: Path) -> Any:
    """Read a file that a program wrote. Files that people type go through `spec.settings`."""
    return json.loads(path.read_bytes())


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """One of our stored formats, without its number."""
    values: dict[str, Any] = read_json(path)
    if values.pop("format") > newest:
        raise InputError(f"{path.parent} was written by a newer zerolora. Upgrade to open it.")
    return values
