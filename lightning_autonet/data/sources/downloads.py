"""Fetching a published file, unless the user has already put it in place."""

import tempfile
from http.client import HTTPException
from pathlib import Path

from torchvision.datasets.utils import download_url

from lightning_autonet.core.errors import InputError

DOWNLOAD_FOLDER = Path("data")


def fetch(url: str, target: Path, md5: str) -> Path:
    """Download ``url`` to ``target`` and check its MD5. A file that is already there is used as it is, unchecked."""
    if not target.exists():
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".download-", dir=target.parent) as scratch:
                download_url(url, scratch, target.name, md5)
                Path(scratch, target.name).replace(target)
        except (OSError, HTTPException, RuntimeError) as error:
            reason = "its checksum is wrong" if isinstance(error, RuntimeError) else error
            raise InputError(
                f"Downloading {url} failed: {reason}. Fetch it by hand and save it as {target}."
            ) from error
    return target
