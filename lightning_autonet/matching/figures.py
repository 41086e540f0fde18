"""A test episode as a picture: queries beside the support images that they attended to."""

from typing import TYPE_CHECKING

from torch import Tensor

from lightning_autonet.core.cost import evaluating
from lightning_autonet.core.drawing import new_figure
from lightning_autonet.data.episodes.sampling import Episodes
from lightning_autonet.matching.fitted import fit_attention
from lightning_autonet.matching.module import MatchingNetwork
from lightning_autonet.matching.network import sum_by_class

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

QUERIES_SHOWN = 8
SUPPORT_SHOWN = 3
RIGHT, WRONG = "#1a7f37", "#cf222e"


def plot_episode(model: MatchingNetwork, episodes: Episodes) -> "Figure":
    """The first of ``episodes``, with a column for each of a few queries."""
    step = -(-episodes.queries.shape[1] // QUERIES_SHOWN)
    support, queries = (episodes.pool.examples(rows) for rows in (episodes.support[0], episodes.queries[0, ::step]))
    support_labels, query_labels = episodes.support_labels[0], episodes.query_labels[0, ::step]
    inputs = model.as_input(support), model.as_input(queries)
    network = model.adapted_to(inputs[0], support_labels.to(model.device))
    with evaluating(network):
        log_attention = network.attend(*network.embed_episodes(inputs[0][None], inputs[1][None])).float().cpu()
    logits = sum_by_class(log_attention, support_labels[None])[0]
    if model.fits_attention:
        with evaluating(network):
            examples, asked = (network.embed(part, True).float().cpu() for part in inputs)
        rule = fit_attention(examples, support_labels)
        logits, log_attention = rule(asked), rule.attention(asked).log().log_softmax(1)[None]
    correct = logits.argmax(1) == query_labels
    shares, places = log_attention[0].exp().topk(min(SUPPORT_SHOWN, len(support)))

    figure = new_figure(max(6, 1.1 * len(queries)), 1.25 * (1 + shares.shape[1]) + 0.3)
    columns = figure.subplots(1 + shares.shape[1], len(queries), squeeze=False).T
    for number, (top, *below) in enumerate(columns):
        _show(top, queries[number], "right" if correct[number] else "wrong", RIGHT if correct[number] else WRONG)
        for axes, share, place in zip(below, shares[number], places[number], strict=True):
            same_class = support_labels[place] == query_labels[number]
            _show(axes, support[place], f"{share:.0%}", RIGHT if same_class else "#777777")
    figure.supxlabel("Top: queries. Below: where their attention went; green is the query's own class.", size=9)
    return figure


def _show(axes: "Axes", image: Tensor, title: str, color: str) -> None:
    image = image[:3] if len(image) >= 3 else image[:1].expand(3, -1, -1)
    low, high = image.min().clamp(max=0), image.max().clamp(min=1)  # a Dataset may have normalised it
    axes.imshow(((image - low) / (high - low)).permute(1, 2, 0).numpy())
    axes.set(xticks=[], yticks=[])
    axes.set_title(title, size=9, color=color)
    axes.spines[:].set(color=color, linewidth=2)
