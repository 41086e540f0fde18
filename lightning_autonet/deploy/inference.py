"""Any trained image model as one plain network, from pixels to the probabilities of named classes."""

import copy
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from lightning_autonet.core.errors import InputError
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.core.seeding import generator
from lightning_autonet.data.pictures import Pictures
from lightning_autonet.data.sources.folders import list_support
from lightning_autonet.enas.search import ENASSearch
from lightning_autonet.matching.module import MatchingNetwork
from lightning_autonet.matching.network import Matcher, sum_by_class

Support = str | Path | Mapping[str, Iterable[str | Path]]  # a folder, or each class's files
SUPPORT_CHUNK = 64


class Classifier(nn.Module):
    """Pixels in [0, 1], shaped [batch, channels, height, width], to probabilities in the order of ``names``."""

    def __init__(self, model: AutonetModule, support: Support | None = None) -> None:
        super().__init__()
        _check_usable(model, support)
        spec = model.spec
        self.framing = Framing(spec.shown_size or spec.image_size, spec.in_channels, spec.shown_share)
        if support is None:
            self.names = spec.names or tuple(map(str, range(spec.num_classes)))
            self.scores = copy.deepcopy(model.network)
        else:
            listing = _listing(support)
            self.names = tuple(sorted({name for _, name in listing}))
            if len(self.names) < 2:
                raise InputError("The support set needs two classes or more. Give one folder, or one file, per class.")
            label_of = {name: label for label, name in enumerate(self.names)}
            labels = torch.tensor([label_of[name] for _, name in listing], device=model.device)
            pictures = Pictures(self.framing.open, [file for file, _ in listing], self.framing)
            self.scores = BoundMatcher(_as_matching(model), pictures, labels)
        self.eval().requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        return self.scores(images).softmax(1)


class BoundMatcher(nn.Module):
    """A Matching Network with its support set already embedded."""

    support: Tensor
    labels: Tensor
    log_counts: Tensor

    def __init__(self, model: MatchingNetwork, pictures: Pictures, labels: Tensor) -> None:
        super().__init__()
        order = torch.randperm(len(labels), generator=generator("support"))  # as in training, not sorted by class
        chunks: Iterable[Tensor] = (pictures[rows].to(model.device) / 255 for rows in order.split(SUPPORT_CHUNK))
        labels = labels[order]
        self.matcher: Matcher = copy.deepcopy(model.network).eval()
        if model.finetune_steps:
            chunks = [torch.cat(list(chunks))]
            self.matcher = model.adapted_to(chunks[0], labels)
        with torch.no_grad():
            features = torch.cat([self.matcher.embed(chunk) for chunk in chunks])
            self.register_buffer("support", self.matcher.in_context(features[None]))
        self.matcher.support_context = None  # its work is done
        self.register_buffer("labels", labels[None])
        self.register_buffer("log_counts", labels.bincount().log())

    def forward(self, images: Tensor) -> Tensor:
        log_attention = self.matcher.attend_in_context(self.support, self.matcher.embed(images, as_queries=True)[None])
        # Each class's mean attention, not its total, or else a class would gain from merely having more examples.
        return sum_by_class(log_attention, self.labels, len(self.log_counts))[0] - self.log_counts


def _listing(support: Support) -> list[tuple[str, str]]:
    if isinstance(support, str | Path):
        return list_support(Path(support).expanduser())
    each = {name: [files] if isinstance(files, str | Path) else files for name, files in support.items()}
    return [(str(file), str(name)) for name in sorted(each) for file in each[name]]


def _as_matching(model: AutonetModule) -> MatchingNetwork:
    """A classifier lends its features."""
    if isinstance(model, MatchingNetwork):
        return model
    backbone = copy.deepcopy(model.network)
    backbone.classifier = nn.Identity()
    return MatchingNetwork(backbone, in_channels=model.spec.in_channels).to(model.device)


def _check_usable(model: AutonetModule, support: Support | None) -> None:
    if isinstance(model, ENASSearch):
        raise InputError("A search's shared weights only rank candidates. Use the retrained checkpoints/best.ckpt.")
    if model.spec.text:
        raise InputError("This model takes text, not images. Give a model that was trained on images.")
    if isinstance(model, MatchingNetwork) and support is None:
        raise InputError("A Matching Network needs examples of your classes. Give them as support, or --support DIR.")
    brings_weights = isinstance(model, MatchingNetwork) and (model.pretrained or model.own_objects)
    if not (model.trained or brings_weights):
        raise InputError("The model has random weights. Train it, load a checkpoint, or name a pretrained backbone.")
