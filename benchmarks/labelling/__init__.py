"""Labelling photos from a few examples: accuracy beside other rules, what the probabilities are worth, and scale."""

from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.common import remembered
from benchmarks.labelling import draws, rivals, scale
from benchmarks.labelling.pools import SETS, pool_of

SHOTS = (1, 5, 20)


def run(data: Path, work: Path) -> list[dict[str, Any]]:
    rivals.install(work / "easyfsl")
    pools, rows = {name: pool_of(name, data, work) for name in SETS}, []
    for name in SETS:
        for shots in SHOTS:
            figures = remembered(work / "labelling" / f"{name}-{shots}.json", draws.measure, pools, name, shots)
            best = max(figures["inductive"].values())
            measure = f"accuracy over {draws.DRAWS} draws, against the best inductive rule on the same features"
            rows.append(_row(f"-{name}-{shots}shot", measure, figures.pop("accuracy"), best) | figures)
    headline = _row("", "the mean of those rows", *(fmean(row[side] for row in rows) for side in ("ours", "baseline")))
    headline["least_lead"] = min(row["ours"] - row["baseline"] for row in rows)
    return [headline, *rows, *remembered(work / "labelling" / "scale.json", scale.measure, data, work)]


def _row(suffix: str, measure: str, ours: float, baseline: float) -> dict[str, Any]:
    name = f"matching-photos{suffix}"
    return {"name": name, "measure": measure, "ours": ours, "baseline": baseline, "ratio": ours / baseline}
