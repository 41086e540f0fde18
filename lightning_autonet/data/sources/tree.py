"""A folder's files at every depth, read once and in an order that is the same on every machine."""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from lightning_autonet.core.console import counted, first_few
from lightning_autonet.core.errors import InputError

IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"),
    *(".heic", ".heif", ".hif", ".avif"),
)
MAX_DEPTH = 100


def is_clutter(name: str) -> bool:
    """What file managers, archivers and notebooks leave behind."""
    return name.startswith(".") or name in ("__MACOSX", "Thumbs.db", "desktop.ini", "@eaDir", "lost+found")


@dataclass(eq=False)
class Folder:
    path: Path
    real_path: str
    files: list[str] = field(default_factory=list)  # those with a wanted ending
    other_files: list[str] = field(default_factory=list)
    children: list["Folder"] = field(default_factory=list)
    links: dict[str, str] = field(default_factory=dict)  # each link in it, and where it leads

    @property
    def name(self) -> str:
        return self.path.name

    def walk(self) -> Iterator["Folder"]:
        yield self
        for child in self.children:
            yield from child.walk()

    @cached_property
    def all_files(self) -> list[str]:
        return [file for folder in self.walk() for file in folder.files]

    @cached_property
    def filled(self) -> list["Folder"]:
        """The subfolders that hold a wanted file, at any depth."""
        return [child for child in self.children if child.files or child.filled]

    def note_other_files(self) -> list[str]:
        others = [file for folder in self.walk() for file in folder.other_files]
        kinds = Counter(Path(file).suffix.lower() or "no ending" for file in others)
        listed = first_few(others if len(others) <= 3 else (f"{n:,} {kind}" for kind, n in kinds.most_common()))
        return [f"{counted(len(others), 'file')} of a type that is not read as an image: {listed}"] if others else []


def read_tree(path: Path, suffixes: tuple[str, ...] = IMAGE_SUFFIXES, above: tuple[str, ...] = ()) -> Folder:
    """Read a folder at every depth. ``above`` holds the real paths of its parents, so that no link leads in a loop."""
    folder = Folder(path, os.path.realpath(path))
    if len(above) > MAX_DEPTH:
        raise InputError(f"{path} lies more than {MAX_DEPTH} folders deep. Move its images up.")
    try:
        with os.scandir(path) as listing:
            entries = sorted((entry for entry in listing if not is_clutter(entry.name)), key=lambda entry: entry.name)
        above += (folder.real_path,)
        for entry in entries:
            target = folder.links.setdefault(entry.path, os.path.realpath(entry)) if entry.is_symlink() else None
            if entry.is_dir():
                if not (target and any(Path(parent).is_relative_to(target) for parent in above)):
                    folder.children.append(read_tree(path / entry.name, suffixes, above))
            elif target and not entry.is_file() and not Path(entry.name).suffix:
                raise InputError(f"The link {entry.path} leads to {target}, which is missing. Mend or remove it.")
            else:
                is_wanted = entry.name.lower().endswith(suffixes) and (target or entry.is_file())
                (folder.files if is_wanted else folder.other_files).append(entry.path)
    except (FileNotFoundError, NotADirectoryError) as error:
        raise InputError(f"{path} is not a folder. Check the path.") from error
    except OSError as error:
        raise InputError(f"Cannot read the folder {path}: {error.strerror}. Allow reading it, or remove it.") from error
    return folder
