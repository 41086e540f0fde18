"""Any trained image model as one plain network, from pixels to the probabilities of named classes."""

from pathlib import Path

import torch
from torch import Tensor, nn

from lightning_autonet.core.errors import InputError
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.data.transforms.preprocessor import Transform
from lightning_autonet.deploy.embedding import Encoder
from lightning_autonet.deploy.models import usable
from lightning_autonet.deploy.reading import Support, note, support_examples
from lightning_autonet.deploy.support import SupportSet
from lightning_autonet.matching.module import Attention, MatchingNetwork

UNKNOWN = ""  # the label of a rejected image, which no folder can be named


class InferenceModel(nn.Module):
    """Maps pixels from ``reader`` [batch, channels, height, width] to probabilities, in the order of ``names``.

    With ``reject_unknown``, an extra last class gets all the probability of an image that is unlike the examples, and
    each image's similarity to them is a second output.
    """

    def __init__(
        self,
        model: AutonetModule | None,
        support: Support | None = None,
        transform: Transform | None = None,
        *,
        attention: Attention = "auto",
        reject_unknown: bool = False,
        batch_size: int = 32,
        cache: str | Path | None = None,
    ) -> None:
        super().__init__()
        require_support(support, attention=attention != "auto", reject_unknown=reject_unknown)
        if support is None and (model is None or isinstance(model, MatchingNetwork)):
            raise InputError(
                "A Matching Network needs examples of your classes. Give them as support, or --support DIR."
            )
        self.examples = [] if support is None else support_examples(support)
        model = usable(model)
        self.support: SupportSet | None = None
        self.head: nn.Module = nn.Identity()
        if support is None:
            self.encoder = Encoder(model, model.network, transform, batch_size, cache)
            self.names = model.spec.names or tuple(map(str, range(model.spec.num_classes)))
            if not model.spec.names:
                note("note: the model does not know its classes' names, so labels are numbers. Give it class_names.")
        else:
            self.support = SupportSet(model, self.examples, attention, transform, batch_size, cache)
            self.encoder, self.head = self.support.encoder, self.support.rule
            self.names = self.support.names + (UNKNOWN,) * reject_unknown
        self.familiarity = self.support.familiarity if self.support and reject_unknown else None
        self.reader = self.encoder.reader
        self.eval().requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        features = self.encoder(images)
        probabilities = self.head(features).softmax(1)
        if self.familiarity is None:
            return probabilities
        similarity = self.familiarity(features)
        is_stranger = (similarity < self.familiarity.threshold)[:, None].float()
        return torch.cat([probabilities * (1 - is_stranger), is_stranger], dim=1), similarity


def require_support(support: Support | None, **options: object) -> None:
    if support is None and (given := [name for name, value in options.items() if value]):
        raise InputError(f"{given[0]} works from examples of your classes. Give them as support, or --support DIR.")
