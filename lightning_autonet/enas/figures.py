"""Plots of a search."""

from typing import TYPE_CHECKING

from lightning_autonet.core.drawing import literal, new_figure
from lightning_autonet.enas.records import Row, cost_name, front_of, size_name

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COSTS = {"parameters": ("parameters", 1), "macs": ("million multiply-adds", 1e6), "latency_ms": ("latency (ms)", 1)}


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


def plot_candidates(candidates: list[Row], metric: str) -> "Figure":
    figure = new_figure(9, 3)
    screening, race = figure.subplots(1, 2)
    size = size_name(candidates)
    label, unit = COSTS[size]
    screening.scatter([c[size] / unit for c in candidates], [c["first_score"] for c in candidates], s=14, color="grey")
    screening.set(title="all candidates, on a few batches", xlabel=label, ylabel=f"{metric}, shared weights")

    finalists = [candidate for candidate in candidates if candidate["final_score"] is not None]
    cost = cost_name(finalists)

    def points(rows: list[Row]) -> tuple[list[float], list[float]]:
        return [row[cost] / COSTS[cost][1] for row in rows], [row["final_score"] for row in rows]

    race.step(*points(front_of(finalists, metric)), where="post", color="#bbbbbb", zorder=0, label="front")
    race.scatter(*points(finalists))
    race.scatter(*points(finalists[:1]), color="C3", marker="*", s=160, label="derived")
    for place, point in enumerate(zip(*points(finalists), strict=True), 1):
        race.annotate(str(place), point, (5, 3), textcoords="offset points", fontsize=8)
    race.set(title="finalists, on all validation data", ylabel=f"{metric}, before retraining")
    race.set(xlabel=COSTS[cost][0])
    race.margins(0.12)
    race.legend(fontsize=8, loc="center left", bbox_to_anchor=(1, 0.5))
    return figure
