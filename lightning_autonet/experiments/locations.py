"""The paths in a configuration, so that a run finds its files from any working directory."""

import os
from pathlib import Path
from typing import Any

from lightning_autonet.core.method import Config, merged

DATA_PATHS = ("root", "labels")
PARENTS_SEARCHED = 3  # a trial lies that far below the folder that its study was started in


def with_absolute_paths(config: Config) -> Config:
    config = merged(config, {})
    model, data = (_arguments(config, section) for section in ("model", "data"))
    places = [(data, "root"), (data, "labels"), (config, "init_from")]
    for section in (model, config.get("retrain", {})):  # an architecture may also be a published name
        if isinstance(name := section.get("architecture"), str) and Path(name).expanduser().is_file():
            places.append((section, "architecture"))
    for section, key in places:
        if isinstance(section.get(key), str) and "://" not in section[key]:
            section[key] = str(Path(section[key]).expanduser().absolute())
    return config


def with_data_found(config: Config, run: Path, new_root: str | None = None) -> Config:
    """A stored run's configuration, for data that has moved along with it, or for the data in ``new_root``."""
    config = merged(config, {})
    data = _arguments(config, "data")
    stored = {key: Path(data[key]).expanduser() for key in DATA_PATHS if isinstance(data.get(key), str)}
    data.update({key: str(_found(path, run)) for key, path in stored.items()})
    if len(stored) == 2 and not Path(data["root"]).exists() and stored["labels"].is_relative_to(stored["root"]):
        depth = len(stored["labels"].relative_to(stored["root"]).parts)  # a renamed root is known by its table
        data["root"] = str(Path(data["labels"]).parents[depth - 1])
    if new_root and data.get("labels"):
        data["labels"] = _table_for(Path(new_root).expanduser(), Path(data["labels"]), data.get("root"))
        if data["labels"] is None and data.get("group_by") not in (None, "none", "folder"):
            data["group_by"] = "auto"
    return config


def _arguments(config: Config, section: str) -> dict[str, Any]:
    return (config.get(section) or {}).get("init_args") or {}


def _found(path: Path, run: Path) -> Path:
    """Find a stored data path that may be relative or have moved, by trying it below the run folder's parents."""
    if path.is_absolute() and path.exists():
        return path
    above = Path(os.path.realpath(run)).parents[:PARENTS_SEARCHED]
    if path.is_absolute():
        candidates = [folder.joinpath(*path.parts[start:]) for start in range(1, len(path.parts)) for folder in above]
    else:
        candidates = [folder / path for folder in (*above[1:2], Path(), *above)]
    return next(filter(Path.exists, candidates), path)


def _table_for(root: Path, table: Path, old_root: str | None) -> str | None:
    """Return the table of labels to use with a new ``root``, or None if the stored table is for other images."""
    old = Path(old_root) if old_root else table.parent
    if table.is_relative_to(old) and (moved := root / table.relative_to(old)).exists():
        return str(moved)
    return str(table) if root.absolute().name == old.name and table.exists() else None
