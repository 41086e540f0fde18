"""Any trained image model as one plain network, from pixels to the probabilities of named classes."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from lightning_autonet.core.errors import InputError
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.core.seeding import generator, seeded
from lightning_autonet.core.spec import DataSpec, Normalize
from lightning_autonet.data.transforms.preprocessor import Transform
from lightning_autonet.deploy.reading import Reader, Support, as_batch, note, support_examples
from lightning_autonet.enas.search import ENASSearch
from lightning_autonet.matching.module import MatchingNetwork
from lightning_autonet.matching.network import Matcher, sum_by_class

SUPPORT_CHUNK = 64


class InferenceModel(nn.Module):
    """Pixels from ``reader``, shaped [batch, channels, height, width], to probabilities in the order of ``names``."""

    def __init__(
        self, model: AutonetModule, support: Support | None = None, transform: Transform | None = None
    ) -> None:
        super().__init__()
        _check_usable(model, support)
        self.reader = Reader.of(model.spec, transform)
        self.normalize = (nn.Identity() if transform else _stated_normalization(model.spec)).to(model.device)
        self.examples = [] if support is None else support_examples(support)
        if support is None:
            self.names = model.spec.names or tuple(map(str, range(model.spec.num_classes)))
            if not model.spec.names:
                note("note: the model does not know its classes' names, so labels are numbers. Give it class_names.")
            self.scores = copy.deepcopy(model.network).float()
        else:
            self.names = tuple(sorted({name for _, name in self.examples}))
            self.scores = self._bound(_as_matching(model))
        self.eval().requires_grad_(False)

    def _bound(self, model: MatchingNetwork) -> "BoundMatcher":
        order = torch.randperm(len(self.examples), generator=generator("support"))  # as in training, not by class
        label_of = {name: label for label, name in enumerate(self.names)}
        labels = torch.tensor([label_of[self.examples[row][1]] for row in order], device=model.device)
        chunks = (
            self.normalize(as_batch([self.reader(self.examples[row][0]) for row in rows], model.device))
            for rows in order.split(SUPPORT_CHUNK)
        )
        return BoundMatcher(model, chunks, labels)

    def forward(self, images: Tensor) -> Tensor:
        return self.scores(self.normalize(images)).softmax(1)


class BoundMatcher(nn.Module):
    """A Matching Network with its support set already embedded."""

    support: Tensor
    labels: Tensor
    log_counts: Tensor

    def __init__(self, model: MatchingNetwork, chunks: Iterable[Tensor], labels: Tensor) -> None:
        super().__init__()
        network = model.network
        if model.finetune_steps:
            chunks = [torch.cat(list(chunks))]
            network = model.adapted_to(chunks[0].to(model.dtype), labels)
        self.matcher: Matcher = copy.deepcopy(network).float().eval()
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


def _stated_normalization(spec: DataSpec) -> nn.Module:
    """What the user's own loaders did before the network got an image."""
    if spec.preprocessing is None or not spec.preprocessing.mean:
        return nn.Identity()
    mean, std = spec.preprocessing.mean, spec.preprocessing.std
    if len(mean) not in (1, spec.in_channels):
        raise InputError(f"preprocessing has {len(mean)} means for {spec.in_channels} channel(s). Give one for each.")
    return Normalize(DataSpec(in_channels=spec.in_channels, mean=mean, std=std))


def _as_matching(model: AutonetModule) -> MatchingNetwork:
    """A classifier lends its features."""
    if isinstance(model, MatchingNetwork):
        return model
    backbone = copy.deepcopy(model.network)
    if not hasattr(backbone, "classifier"):
        raise InputError(f"To match examples, {model.kind} has to lose its head. Name its last layer `classifier`.")
    backbone.classifier = nn.Identity()
    with seeded("matching"):  # or else making it would draw from the user's stream
        return MatchingNetwork(backbone, in_channels=model.spec.in_channels).to(model.device)


def _check_usable(model: AutonetModule, support: Support | None) -> None:
    if not isinstance(model, AutonetModule):
        raise InputError(f"The model must be a module, not a {type(model).__name__}. For a file, use load(path).")
    if isinstance(model, ENASSearch):
        raise InputError("A search's shared weights only rank candidates. Use the retrained checkpoints/best.ckpt.")
    if model.spec.text:
        raise InputError("This model takes text, not images. Give a model that was trained on images.")
    if isinstance(model, MatchingNetwork) and support is None:
        raise InputError("A Matching Network needs examples of your classes. Give them as support, or --support DIR.")
    brings_weights = isinstance(model, MatchingNetwork) and (model.pretrained or model.own_objects)
    if not (model.trained or brings_weights):
        raise InputError("The model has random weights. Train it, load a checkpoint, or name a pretrained backbone.")
