"""The outcome of a comparison: its table, plot and verdict."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any

from scipy import stats

from lightning_autonet.core.drawing import literal, new_figure
from lightning_autonet.core.method import Trial
from lightning_autonet.core.metrics import interval95
from lightning_autonet.report.html import figure_uri, write_html

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _by_arm(trials: Sequence[Trial], name: str) -> dict[str, list[float]]:
    values: dict[str, list[float]] = {}
    for trial in trials:
        values.setdefault(trial.arm, []).append(trial.results[name])
    return values


def summarize_arms(trials: Sequence[Trial], metric: str) -> list[dict[str, Any]]:
    sizes = _by_arm(trials, "parameters")
    return [
        {
            "arm": arm,
            "runs": len(scores),
            metric: fmean(scores),
            f"{metric}_std": stdev(scores) if len(scores) > 1 else None,
            f"{metric}_ci95": interval95(scores),
            "parameters": round(fmean(sizes[arm])),
        }
        for arm, scores in _by_arm(trials, metric).items()
    ]


def _shown(value: float | None, metric: str) -> str:
    if value is None:
        return "n/a"
    return f"{value:.2%}" if "accuracy" in metric else f"{value:.1f}" if "perplexity" in metric else f"{value:.4g}"


def _rows(arms: list[dict[str, Any]], metric: str) -> list[list[str]]:
    rows = [["", "runs", f"{metric} ± sd", "95% interval", "parameters"]]
    for arm in arms:
        mean, std, interval = (_shown(arm[metric + suffix], metric) for suffix in ("", "_std", "_ci95"))
        rows.append([arm["arm"], str(arm["runs"]), f"{mean} ± {std}", f"± {interval}", f"{arm['parameters']:,}"])
    return rows


def table(arms: list[dict[str, Any]], metric: str) -> str:
    rows = _rows(arms, metric)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def verdict(trials: Sequence[Trial], ours: str, other: str, metric: str, mode: str) -> str:
    """A win needs Welch's 95% interval of the difference to exclude zero."""
    scores = _by_arm(trials, metric)
    first, second = scores[ours], scores[other]
    lead = (fmean(first) - fmean(second)) * (1 if mode == "max" else -1)
    gap = f"{'ahead' if lead >= 0 else 'behind'} by {_shown(abs(lead), metric)}"
    if min(len(first), len(second)) < 2:
        return f"Against {other}, the search is {gap}, but one run cannot show whether that is chance. Use more seeds."
    low, high = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    margin = 0.0 if math.isnan(high - low) else float(high - low) / 2  # scores with no spread at all
    outcome = "did not measurably beat" if abs(lead) <= margin else "beat" if lead > 0 else "lost to"
    return f"The search {outcome} {other}: {gap} ± {_shown(margin, metric)}."


def plot_study(trials: Sequence[Trial], metric: str) -> "Figure":
    scores = _by_arm(trials, metric)
    figure = new_figure(7, 1 + 0.5 * len(scores))
    axes = figure.subplots()
    for row, values in enumerate(scores.values()):
        axes.errorbar(fmean(values), row, xerr=stdev(values) if len(values) > 1 else 0, fmt="D", color="C0", capsize=4)
        axes.scatter(values, [row + 0.2] * len(values), color="#999999", s=12)
    axes.set_yticks(range(len(scores)), [literal(arm) for arm in scores])
    axes.set(xlabel=f"{metric}: each run, and the mean ± standard deviation", ylim=(len(scores) - 0.5, -0.5))
    return figure


def write_study_page(
    path: Path, arms: list[dict[str, Any]], metric: str, lines: Sequence[str], figure: "Figure"
) -> None:
    """``lines`` are the verdicts and conclusions. The page has the table anyway, so it may be among them."""
    sentences = [line for line in lines if line != table(arms, metric)]
    write_html(path, "study.html", title="Study", lines=sentences, rows=_rows(arms, metric), plot=figure_uri(figure))
