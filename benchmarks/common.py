"""What the benchmarks share: their machine, their data, and running the real command line."""

import os
import platform
import shutil
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from lightning_autonet.cli import main
from lightning_autonet.core.files import read_json, replacing, write_json

CONFIGS = Path(__file__).parent / "configs"  # of the studies that need other settings than a preset has
DEVICE = torch.device("cuda" if torch.cuda.device_count() else "cpu")
ON_GPU = DEVICE.type == "cuda"
WORKERS = min(8, os.cpu_count() or 1) if ON_GPU else 1  # of a study; no one trial can keep a GPU busy


def describe_machine() -> dict[str, Any]:
    return {
        "hardware": {
            "machine": platform.machine(),
            "cores": os.cpu_count(),
            "vector_instructions": torch.backends.cpu.get_cpu_capability(),
            "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        },
        "versions": {"python": platform.python_version()}
        | {name: version(name) for name in ("lightning-autonet", "torch", "lightning")},
    }


def unpacked(archive: Path, work: Path) -> Path:
    folder = work / archive.name.split(".")[0]
    if not folder.exists():
        with replacing(folder) as partial:
            shutil.unpack_archive(archive, partial, filter="data")
    return folder


def command(name: str, root: Path, *arguments: object) -> tuple[Path, dict[str, Any]]:
    """Run a command under ``root``, or go on with the one there, and return its folder and results."""
    folder = next(root.glob("*/config.yaml"), None)
    if folder is None or not folder.with_name("results.json").exists():
        resume = ["--ckpt_path", folder.parent] if folder else []
        quiet = ["--trainer.default_root_dir", root, "--trainer.enable_progress_bar", "false"]
        main([str(argument) for argument in (name, *arguments, *quiet, *resume)])
    [results] = root.glob("*/results.json")
    return results.parent, read_json(results)


def remembered(path: Path, work: Callable[..., Any], *arguments: Any) -> Any:
    """What ``work`` returns, kept in a JSON file so that an interrupted benchmark does not do it again."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, work(*arguments))
    return read_json(path)
