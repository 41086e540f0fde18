"""What a search leaves in its run's folder: the ranking, each finalist's file, and the front of score against cost."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from lightning_autonet.core.files import write_json, write_records
from lightning_autonet.core.latency import can_measure_latency
from lightning_autonet.enas.search import ENASSearch
from lightning_autonet.enas.spaces import BUILT_IN

ARCHITECTURE, FRONT = "architecture.json", "front.csv"
RANKING, SEARCH_CHECKPOINT = "search/ranking.json", "search/checkpoints/last.ckpt"
Row = dict[str, Any]  # a candidate's fields


def finalist_file(place: int) -> str:
    return f"search/finalists/{place}.json"


def search_beside(architecture: Path) -> Path | None:
    """The checkpoint of the search that wrote this file, if the file is still in that run's folder."""
    parents = architecture.absolute().parents
    run = parents[2] if architecture.match(finalist_file("*")) else parents[0]  # type: ignore[arg-type]
    return run / SEARCH_CHECKPOINT if (run / SEARCH_CHECKPOINT).is_file() else None


def save_ranking(search: ENASSearch, path: Path) -> None:
    summary = {search.monitor[0]: search.ranking[0].final_score, "search/controller_updates": search.updates_done}
    candidates = [asdict(candidate) for candidate in search.ranking]
    write_json(
        path, {"metric": search.task.metric, "summary": summary, "candidates": candidates, "history": search.history}
    )


def save_search(search: ENASSearch, folder: Path) -> None:
    finalists = [candidate for candidate in search.ranking if candidate.final_score is not None]
    may_export = type(search.space) in BUILT_IN.values() and not search.space.text
    if search.limits["latency_ms"] or (may_export and can_measure_latency()):
        costs = search.budget().costs
        finalists = [replace(c, latency_ms=round(costs.exact(c.choices, "latency_ms"), 4)) for c in finalists]
        search.ranking[: len(finalists)] = finalists
    for place, finalist in enumerate(finalists, 1):
        search.architecture_of(finalist.choices).save(folder / finalist_file(place))
    rows, metric = [asdict(finalist) for finalist in finalists], search.task.metric
    write_records(
        folder / FRONT,
        [
            {"architecture": finalist_file(rows.index(row) + 1), metric: row["final_score"]}
            | {"log_loss": row["final_log_loss"], "image_size": search.space.input_side(row["choices"])}
            | {name: row[name] for name in ("latency_ms", "macs", "parameters")}
            for row in front_of(rows, metric)
        ],
    )
    save_ranking(search, folder / RANKING)
    search.architecture_of(finalists[0].choices).save(folder / ARCHITECTURE)


def size_name(candidates: list[Row]) -> str:
    return "macs" if "macs" in candidates[0] else "parameters"  # a ranking from version 0.1.0 has no macs


def cost_name(finalists: list[Row]) -> str:
    return size_name(finalists) if finalists[0].get("latency_ms") is None else "latency_ms"


def front_of(finalists: list[Row], metric: str) -> list[Row]:
    """Return the Pareto front, cheapest first: the finalists that no other beats in both score and cost."""
    cost, sign = cost_name(finalists), -1 if metric == "perplexity" else 1
    front: list[Row] = []
    for row in sorted(finalists, key=lambda row: (row[cost], -sign * row["final_score"])):
        if not front or sign * row["final_score"] > sign * front[-1]["final_score"]:
            front.append(row)
    return front
