"""Reading text, JSON and YAML defensively, and writing files that are either whole or absent."""

import csv
import io
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from lightning_autonet.core.errors import InputError

MAX_DEPTH = 50  # of a JSON or YAML file
MAX_VALUES = 1_000_000  # YAML aliases can make a small file stand for billions


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an ``OSError`` inside the block into an ``InputError`` that says ``path`` cannot be written."""
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise InputError(f"Cannot write {path}: {reason}. Free some space, or choose another place.") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, and move its content to ``path`` only if the block succeeds.

    If ``path`` is a link or a pipe, the content goes through it, and it is not replaced.
    """
    with writing(path):
        if is_stream(path):
            with tempfile.TemporaryDirectory() as scratch:
                yield Path(scratch, path.name)
                with Path(scratch, path.name).open("rb") as written, path.open("ab") as stream:
                    shutil.copyfileobj(written, stream)
            return
        target = Path(os.path.realpath(path))
        partial = target.with_name(f".{os.getpid()}-{path.name}")
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            if target.is_file():
                shutil.copymode(target, partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def is_stream(path: Path) -> bool:
    return path.is_fifo() or path.is_char_device() or str(path).startswith(("/dev/stdout", "/dev/stderr", "/dev/fd/"))


def output_path(name: str | Path, inputs: Iterable[str | Path | None] = ()) -> Path:
    """Return the path of an output, after checking that it can be written and is none of the ``inputs``."""
    path = Path(name).expanduser()
    with writing(path):
        if path.is_dir() or str(name).endswith(("/", os.sep)):
            raise InputError(f"The output {path} is a folder. Name a file, such as one inside it.")
        if is_stream(path):
            return path
        for source in map(Path, filter(None, inputs)) if path.exists() else ():
            if source.expanduser().exists() and path.samefile(source.expanduser()):
                raise InputError(f"The output {path} would replace the input {source}. Choose another name.")
        folder = next(parent for parent in Path(os.path.realpath(path)).parents if parent.exists())
        tempfile.TemporaryFile(dir=folder).close()
    return path


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def csv_lines(rows: Iterable[Sequence[Any]]) -> Iterator[str]:
    line = io.StringIO()
    writer = csv.writer(line)  # it quotes a lone carriage return only if its own lines end with one
    for row in rows:
        line.seek(0)
        line.truncate()
        writer.writerow(row)
        yield line.getvalue()[:-2] + "\n"


def write_csv(path: Path, rows: Iterable[Sequence[Any]]) -> None:
    """Write rows as UTF-8. File names in them that are not valid UTF-8 keep their original bytes."""
    with replacing(path) as partial, partial.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
        file.writelines(csv_lines(rows))


def write_records(path: Path, records: Sequence[dict[str, Any]]) -> list[str]:
    """Write dictionaries as the rows of a table, and return its columns."""
    columns = list(dict.fromkeys(name for record in records for name in record))
    write_csv(path, [columns, *([record.get(name) for name in columns] for record in records)])
    return columns


def spreadsheet_text(text: str) -> str:
    """Escape a CSV cell that a spreadsheet would run as a formula. Plain numbers stay as they are."""
    risky = text.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"[+-]\d+(\.\d+)?", text)
    return f"'{text}" if risky else text


def read_text(path: Path) -> str:
    """Read a file in UTF-8, or in the UTF-16 that Windows calls Unicode."""
    try:
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def read_json(path: Path) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        entries = {}
        for key, value in pairs:
            if key in entries:
                raise InputError(f"{path} gives {key!r} twice. Remove one of them.")
            entries[key] = value
        return entries

    try:
        return _shallow(json.loads(read_text(path), object_pairs_hook=without_repeats), path)
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not valid JSON: {error}. Correct that line.") from error
    except RecursionError as error:
        raise _too_deep(path) from error


class _LoaderWithoutRepeats(yaml.SafeLoader):
    """Refuses a repeated key, of which PyYAML would silently keep only the last value."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode) and key.value != "<<"):
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return node


def parse_yaml(text: str, name: object) -> Any:
    try:
        return _shallow(yaml.load(text, _LoaderWithoutRepeats), name)
    except yaml.YAMLError as error:
        remedy = "Replace its no-break spaces with plain ones" if "\xa0" in text else "Correct it"
        raise InputError(f"{name} is not valid YAML. {remedy}:\n{error}") from error
    except RecursionError as error:
        raise _too_deep(name) from error


def _shallow(value: Any, name: object) -> Any:
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = [part.values() if isinstance(part, dict) else part for part in level if type(part) in (dict, list)]
        if sum(map(len, containers)) > MAX_VALUES:
            break
        if not (level := [part for container in containers for part in container]):
            return value
    raise _too_deep(name)


def _too_deep(name: object) -> InputError:
    return InputError(
        f"{name} is nested more than {MAX_DEPTH} deep, or has over {MAX_VALUES:,} values. Check that it is the "
        "right file."
    )
