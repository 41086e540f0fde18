"""The outcome of a comparison: its table, plot and verdict."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import stats

from lightning_autonet.core.drawing import literal, new_figure
from lightning_autonet.core.method import Trial
from lightning_autonet.core.metrics import interval95
from lightning_autonet.report.html import figure_uri, write_html

if TYPE_CHECKING:
    from matplotlib.figure import Figure

POWER, MOST_SEEDS = 0.8, 1000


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


def paired_leads(trials: Sequence[Trial], ours: str, other: str, metric: str) -> list[float]:
    """Return, for each seed, the score of arm ``ours`` minus the mean of arm ``other``.

    The runs of one seed all follow from one search, so together they count as one observation.
    """

    def score(arm: str, seed: int) -> float:
        return fmean(trial.results[metric] for trial in trials if (trial.arm, trial.seed) == (arm, seed))

    seeds = sorted(set.intersection(*({trial.seed for trial in trials if trial.arm == arm} for arm in (ours, other))))
    return [score(ours, seed) - score(other, seed) for seed in seeds]


def seeds_to_resolve(leads: Sequence[float]) -> int | None:
    """Return the seeds that a paired t-test needs to find this lead four times in five, or None if over MOST_SEEDS."""
    effect = abs(fmean(leads)) / (stdev(leads) or 1e-12)
    counts = np.arange(2, MOST_SEEDS + 1)
    power = stats.nct.sf(stats.t.ppf(0.975, counts - 1), counts - 1, min(effect, 100) * np.sqrt(counts))
    return int(counts[power >= POWER][0]) if (power >= POWER).any() else None


def verdict(trials: Sequence[Trial], ours: str, other: str, metric: str, mode: str) -> str:
    """Say in a sentence whether ``ours`` won: the 95% interval of its lead, paired by seed, must exclude zero."""
    leads = [lead * (1 if mode == "max" else -1) for lead in paired_leads(trials, ours, other, metric)]
    lead, margin = fmean(leads), interval95(leads)
    gap = f"{'ahead' if lead >= 0 else 'behind'} by {_shown(abs(lead), metric)}"
    if margin is None:
        return f"Against {other}, the search is {gap}, but one run cannot show whether that is chance. Use more seeds."
    gap += f" ± {_shown(margin, metric)} over {len(leads)} seeds"
    if abs(lead) > margin:
        return f"The search {'beat' if lead > 0 else 'lost to'} {other}: {gap}."
    seeds = seeds_to_resolve(leads)
    needed = f"about {seeds:,}" if seeds else f"over {MOST_SEEDS:,}"
    return (
        f"The search did not measurably beat {other}: {gap}. A difference of that size takes {needed} seeds to resolve."
    )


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
