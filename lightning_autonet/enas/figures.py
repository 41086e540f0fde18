"""Plots of a search."""

from typing import TYPE_CHECKING, Any

from lightning_autonet.core.drawing import literal, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_controller(history: list[dict[str, float]]) -> "Figure":
    figure = new_figure(9, 2.8)
    reward, entropy, options = figure.subplots(1, 3, width_ratios=[1, 1, 1.2])
    updates = [row["update"] for row in history]
    marker = "." if len(history) < 60 else None
    for name in history[0]:
        axes = {"reward": reward, "baseline": reward, "entropy": entropy}.get(name, options)
        if name != "update":
            axes.plot(updates, [row[name] for row in history], marker=marker, label=literal(name.removeprefix("p/")))
    for axes, title in ((reward, "reward"), (entropy, "entropy (nats)"), (options, "operation probabilities")):
        axes.set(title=title, xlabel="controller updates")
    reward.legend(fontsize=8)
    if options.lines:
        options.legend(fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def plot_candidates(candidates: list[dict[str, Any]], metric: str) -> "Figure":
    figure = new_figure(9, 3)
    axes = figure.subplots()
    finalists = [candidate for candidate in candidates if candidate["final_score"] is not None]
    for group, score, look in (
        (candidates, "first_score", {"label": "on one batch", "color": "#bbbbbb", "s": 14}),
        (finalists, "final_score", {"label": "finalists, on all validation data", "color": "C0"}),
        (finalists[:1], "final_score", {"label": "derived", "color": "C3", "marker": "*", "s": 160}),
    ):
        axes.scatter([c["parameters"] for c in group], [c[score] for c in group], **look)
    axes.set(xlabel="parameters when retrained", ylabel=f"{metric}, shared weights")
    axes.legend(fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure
