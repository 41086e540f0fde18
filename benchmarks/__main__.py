"""Runs one benchmark and writes its rows, with the hardware and versions behind them."""

import argparse
import contextlib
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks import controller, fewshot, labelling, language, nas_bench, photos, search, speed, studies, wiring
from benchmarks.common import describe_machine, remembered
from lightning_autonet.core.files import read_json, write_json
from lightning_autonet.experiments.tracking import tracked

Part = Callable[[Path, Path], list[dict[str, Any]]]  # of the data folder and a working folder
FIGURES = ("ours", "baseline", "ratio")
BENCHMARKS: dict[str, dict[str, Part]] = {
    "speed": dict(speed.PARTS),
    "controller": {"nas-bench-macro": controller.run},
    "studies": {"study-workers": studies.run},
    "search": {
        "nas-bench-macro": nas_bench.run,
        "trashnet": photos.trashnet,
        "trashnet-latency": photos.trashnet_latency,
        "photos-cifar10": photos.cifar10,
        "photos-tiny-imagenet": photos.tiny_imagenet,
        "cifar10": search.run,
    },
    "accuracy": {
        "enas-pydoc": language.pydoc,
        "enas-ptb": language.treebank,
        "randwire-cifar10": wiring.cifar10,
        "randwire-generators": wiring.generators,
        "matching-omniglot": fewshot.omniglot,
        "matching-omniglot-long": fewshot.omniglot_long,
        "matching-ptb": fewshot.treebank,
        "matching-tiny-imagenet": fewshot.tiny_imagenet,
        "matching-photos": labelling.run,
    },
}


def _rows(part: Part, options: argparse.Namespace, work: str) -> list[dict[str, Any]]:
    """Each row says where it ran, since the parts of one file may come from several machines."""
    where = {"threads": torch.get_num_threads(), "gpu": describe_machine()["hardware"]["gpu"]}
    return [row | where for row in part(options.data, Path(work))]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("name", choices=BENCHMARKS)
    parser.add_argument("--data", type=Path, required=True, help="the folder of archives; see docs/results.md")
    parser.add_argument("--out", type=Path, required=True, help="the JSON file to write; any plots go beside it")
    parser.add_argument("--only", nargs="+", help="run only these parts, and keep the other rows of --out")
    parser.add_argument("--work", type=Path, help="keep runs and finished parts here, so that it can be resumed")
    parser.add_argument("--wandb", metavar="PROJECT", help="log the results to this Weights & Biases project")
    options = parser.parse_args(arguments)
    parts = BENCHMARKS[options.name]
    if unknown := set(options.only or ()) - set(parts):
        parser.error(f"{options.name} has no part {unknown.pop()}; it has {', '.join(parts)}")
    if not options.data.is_dir():
        parser.error(f"--data {options.data} is not a folder")

    rows, plots = [], []
    with contextlib.nullcontext(options.work) if options.work else tempfile.TemporaryDirectory() as work:
        for name in options.only or parts:
            rows += remembered(Path(work) / "parts" / f"{options.name}-{name}.json", _rows, parts[name], options, work)
            earlier = read_json(options.out)["rows"] if options.only and options.out.exists() else []
            report = describe_machine() | {"rows": list({row["name"]: row for row in earlier + rows}.values())}
            options.out.parent.mkdir(parents=True, exist_ok=True)
            write_json(options.out, report)
            plots = [Path(shutil.copy(plot, options.out.parent)) for plot in Path(work).glob("plots/*")]
    for row in rows:
        print(f"{row['name']}:", ", ".join(f"{side} {row[side]:.4g}" for side in FIGURES if row.get(side) is not None))
    settings = {name: report[name] for name in ("hardware", "versions")} | {"parts": options.only or list(parts)}
    with tracked(options.wandb, f"benchmark-{options.name}", settings) as tracker:
        tracker.summary({f"{row['name']}/{name}": row[name] for row in rows for name in FIGURES if name in row})
        tracker.table(
            "results",
            [{name: value for name, value in row.items() if not isinstance(value, dict | list)} for row in rows],
        )
        tracker.files([options.out, *plots])


if __name__ == "__main__":
    main()
