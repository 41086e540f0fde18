"""A job that SLURM requeues starts its command again, which then has to find the folder that it made."""

import hashlib
import json
import os
import subprocess
from pathlib import Path

from lightning.pytorch.plugins.environments import SLURMEnvironment

from lightning_autonet.core.console import is_main_process, say
from lightning_autonet.core.files import read_text, write_text
from lightning_autonet.core.method import Config
from lightning_autonet.experiments.folder import RunFolder


def requeue() -> None:
    name = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in os.environ:  # one task's own number also stands for the whole array
        name = "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format_map(os.environ)
    say(f"Requeuing SLURM job {name}")
    subprocess.run(["scontrol", "requeue", name], check=False)  # which says why, if it fails


def signature(*asked: object) -> str | None:
    """Identify a command within a SLURM job, whose script may run several. Outside SLURM, return None."""
    if "SLURM_JOB_ID" not in os.environ:
        return None
    digest = hashlib.blake2b(json.dumps(asked, sort_keys=True, default=str).encode(), digest_size=8).hexdigest()
    return f"{os.environ['SLURM_JOB_ID']} {digest}\n"


def sign(folder: RunFolder, signature: str | None) -> None:
    if signature and is_main_process():
        write_text(folder.slurm_job, signature)


def folder_before_requeue(root: str | None, signature: str | None) -> RunFolder | None:
    if not signature or not int(os.environ.get("SLURM_RESTART_COUNT", 0)):
        return None
    notes = Path(root or ".").expanduser().glob(RunFolder(Path("*")).slurm_job.as_posix())
    own = [note for note in notes if os.access(note, os.R_OK) and read_text(note) == signature]
    return RunFolder(max(own, key=lambda note: note.stat().st_mtime_ns).parent) if own else None


def without_foreign_checkpoints(settings: Config) -> Config:
    """Under SLURM, give the Trainer a root folder of this job's own.

    It would otherwise resume from any hpc_ckpt_*.ckpt in its default_root_dir, whichever job left it there.
    """
    if not SLURMEnvironment.detect():
        return settings
    own = Path(settings["default_root_dir"] or ".", f"slurm-{os.environ.get('SLURM_JOB_ID')}")
    return settings | {"default_root_dir": str(own)}
