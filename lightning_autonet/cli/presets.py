"""The configurations that ship with the package."""

from pathlib import Path

from lightning_autonet.core.files import read_text

_PACKAGE = Path(__file__).parents[1]
FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"  # wheel, or checkout


def preset_files() -> dict[str, Path]:
    return {path.relative_to(FOLDER).with_suffix("").as_posix(): path for path in sorted(FOLDER.rglob("*.yaml"))}


def presets() -> None:
    """List the presets that --config takes by name."""
    for name, path in preset_files().items():
        print(f"{name:26}{read_text(path).splitlines()[0].removeprefix('# ')}")
