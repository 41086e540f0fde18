"""How well a support set will label new images."""

import time
from pathlib import Path

from lightning_autonet.core.errors import require_at_least
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.data.transforms.preprocessor import Transform
from lightning_autonet.deploy.embedding import Encoder
from lightning_autonet.deploy.models import usable
from lightning_autonet.deploy.reading import Support, support_examples
from lightning_autonet.deploy.support import SupportSet
from lightning_autonet.matching.module import Attention
from lightning_autonet.report.estimate import Estimate

IMAGES_TIMED, SECONDS_TIMED = 8, 0.2


def estimate(
    model: AutonetModule | None,
    support: Support,
    batch_size: int = 32,
    *,
    transform: Transform | None = None,
    attention: Attention = "auto",
    cache: str | Path | None = None,
) -> Estimate:
    """Forecast how well some examples will label new images, by labelling each example from the others.

    The arguments are those of ``classify``.

    Returns:
        An object that prints as the ``estimate`` command's text. It has the expected ``accuracy``, its 95% interval
        from ``accuracy_low`` to ``accuracy_high``, each class's ``recalls``, the ``confusions`` between classes, and
        the ``suspects`` that look mislabelled. The accuracy is None if no class has two examples.

    Example:
        >>> forecast = estimate(load("model.ckpt"), "examples")
        >>> print(forecast)
        expected accuracy: ...% (95% interval ...% to ...%), on 2 classes, 10 examples
        ...
    """
    require_at_least(1, batch_size=batch_size)
    examples = support_examples(support)
    bound = SupportSet(usable(model), examples, attention, transform, batch_size, cache)
    speed = _images_per_second(bound.encoder)
    return Estimate.of(bound.names, bound.paths, bound.forecast(), speed, bound.is_finetuned)


def _images_per_second(encoder: Encoder) -> float:
    """Time the network on noise, since with a cache it may not have run on the examples at all."""
    images = encoder.noise(IMAGES_TIMED if encoder.device.type == "cpu" else encoder.batch_size)
    encoder.of_pixels(images)
    start, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < SECONDS_TIMED or not count:
        count += len(encoder.of_pixels(images))
    return count / seconds
