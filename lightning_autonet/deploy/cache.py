"""A cache of embeddings on disk, keyed by a file's content and by everything that decides a model's output."""

import hashlib
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import PIL
import torch
from torch import Tensor, nn

from lightning_autonet.core.errors import InputError
from lightning_autonet.data.sources.decoding import read_bytes

FORMAT = 1  # raise it when a file's pixels come to be read in another way
PROBE = b"probe"
SECONDS_TO_WAIT = 60  # for another process that writes


def file_key(file: str) -> bytes:
    """Hash a file's content, since names and dates can mislead. A TIFF's ending counts too: it picks the decoder."""
    return hashlib.sha256(read_bytes(file)).digest() + bytes([file.lower().endswith((".tif", ".tiff"))])


def model_key(network: nn.Module, *settings: object) -> bytes:
    digest = hashlib.sha256(repr((FORMAT, PIL.__version__, network, settings)).encode())
    for name, values in (*network.named_parameters(), *network.named_buffers()):
        digest.update(name.encode())
        digest.update(values.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.digest()


class EmbeddingCache:
    """One model's rows in a SQLite file, which processes can share and which survives a kill.

    The model's key covers its weights and settings, but not its code. So the cache also keeps ``probe``, the model's
    output for a fixed picture, and drops the model's rows if that changes.
    """

    def __init__(self, folder: str | Path, model: bytes, probe: Tensor) -> None:
        self.path, self.model = Path(folder).expanduser() / "embeddings.sqlite", model
        with self._database() as database:
            columns = "model BLOB, content BLOB, features BLOB, PRIMARY KEY (model, content)"
            database.execute(f"CREATE TABLE IF NOT EXISTS embeddings ({columns})")
        earlier = self.find([PROBE]).get(PROBE)
        if earlier is None or earlier.shape != probe.shape or not (earlier - probe).norm() <= 1e-3 * probe.norm():
            with self._database() as database:
                database.execute("DELETE FROM embeddings WHERE model = ?", [model])
            self.store({PROBE: probe})

    def find(self, keys: Sequence[bytes]) -> dict[bytes, Tensor]:
        query = "SELECT features FROM embeddings WHERE model = ? AND content = ?"
        with self._database() as database:
            rows = {key: database.execute(query, [self.model, key]).fetchone() for key in keys}
        return {key: torch.from_numpy(np.frombuffer(row[0], "<f4").copy()) for key, row in rows.items() if row}

    def store(self, features: Mapping[bytes, Tensor]) -> None:
        rows = [(self.model, key, row.numpy().astype("<f4").tobytes()) for key, row in features.items()]
        with self._database() as database:
            database.executemany("INSERT OR REPLACE INTO embeddings VALUES (?, ?, ?)", rows)

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, SECONDS_TO_WAIT)) as database, database:
                yield database
        except (OSError, sqlite3.Error) as error:
            raise InputError(
                f"Cannot use the cache {self.path}: {error}. Delete it, free some space, or choose another folder."
            ) from error
