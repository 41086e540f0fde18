"""Plots of a run."""

from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_autonet.core.drawing import new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CALIBRATION_BINS = 10


def plot_training(metrics: list[dict[str, Any]], names: list[str]) -> "Figure":
    figure = new_figure(9, 2.8)
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        by_step = {int(row["step"]): float(row[name]) for row in metrics if name in row}  # a resumed run repeats steps
        axes.plot(list(by_step), list(by_step.values()), marker="." if len(by_step) < 60 else None)
        axes.set(title=name, xlabel="batches")
    return figure


def plot_calibration(confidence: np.ndarray, is_right: np.ndarray) -> "Figure":
    bins = np.minimum(np.nan_to_num(confidence) * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    counts = np.bincount(bins, minlength=CALIBRATION_BINS)
    stated, actual = (np.bincount(bins, values, CALIBRATION_BINS)[counts > 0] for values in (confidence, is_right))
    figure = new_figure(8, 3.2)
    curve, histogram = figure.subplots(1, 2, sharex=True)
    curve.plot([0, 1], [0, 1], color="#999999", linestyle="--", label="as sure as it should be")
    filled = counts[counts > 0]
    curve.scatter(stated / filled, actual / filled, 15 + 200 * filled / filled.max(), label="this model", clip_on=False)
    curve.set(xlabel="probability given to the answer", ylabel="share of answers that are right", xlim=(0, 1))
    curve.legend(fontsize=8, markerscale=0.5)
    histogram.bar((np.arange(CALIBRATION_BINS) + 0.5) / CALIBRATION_BINS, counts, 0.9 / CALIBRATION_BINS)
    histogram.set(xlabel="probability given to the answer", ylabel="test images")
    return figure
