"""Other rules on the same features, which they get at unit length. Each returns a score for each query and class."""

import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from lightning_autonet.matching.network import COSINE_SCALE

Rival = Callable[[Tensor, Tensor, Tensor], Tensor]


def install(folder: Path) -> None:
    if not (folder / "easyfsl").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", str(folder)]
        subprocess.run([*pip, "easyfsl==1.5.0"], check=True)
    sys.path.append(str(folder))


def _paper(support: Tensor, labels: Tensor, queries: Tensor) -> Tensor:
    return (COSINE_SCALE * queries @ support.T).softmax(1) @ F.one_hot(labels).float()


def _logistic(support: Tensor, labels: Tensor, queries: Tensor, c: float) -> Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The number of unique classes")  # as at one shot
        return torch.from_numpy(LogisticRegression(C=c, max_iter=1000).fit(support, labels).predict_proba(queries))


def _easyfsl(name: str, support: Tensor, labels: Tensor, queries: Tensor, centred: bool = False) -> Tensor:
    import easyfsl.methods

    centring = {"feature_centering": support.mean(0), "feature_normalization": 2} if centred else {}
    method = getattr(easyfsl.methods, name)(**centring)
    method.process_support_set(support, labels)
    return method(queries).detach()


INDUCTIVE: dict[str, Rival] = {
    "paper": _paper,
    "nearest-mean": partial(_easyfsl, "PrototypicalNetworks"),
    "logistic-1": partial(_logistic, c=1),
    "logistic-30": partial(_logistic, c=30),
    "SimpleShot": partial(_easyfsl, "SimpleShot"),
    "SimpleShot-centred": partial(_easyfsl, "SimpleShot", centred=True),
    "Finetune": partial(_easyfsl, "Finetune"),
}
TRANSDUCTIVE: dict[str, Rival] = {name: partial(_easyfsl, name) for name in ("BDCSPN", "PTMAP")}
