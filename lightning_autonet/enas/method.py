"""ENAS as a whole job: search, derive and retrain; and the baselines that show whether the search beat chance."""

import inspect
import json
import math
import random
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from jsonargparse import ArgumentParser
from lightning import LightningDataModule, Trainer
from scipy.stats import kendalltau

from lightning_autonet.core.checkpoints import header_of, read_checkpoint
from lightning_autonet.core.console import is_main_process, say
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.files import read_json
from lightning_autonet.core.method import Config, Factory, Method, Results, Stage, Trial, merged
from lightning_autonet.core.seeding import seed_from
from lightning_autonet.core.spec import DataSpec
from lightning_autonet.enas.architecture import Architecture
from lightning_autonet.enas.figures import plot_candidates, plot_controller
from lightning_autonet.enas.heldout import held_out_batches
from lightning_autonet.enas.mutations import decisions_between, mutate, swap_operation
from lightning_autonet.enas.planning import is_pretrained, planned
from lightning_autonet.enas.records import (
    ARCHITECTURE,
    RANKING,
    SEARCH_CHECKPOINT,
    finalist_file,
    save_search,
    search_beside,
)
from lightning_autonet.enas.retrain import ENASRetrain
from lightning_autonet.enas.search import ENASSearch
from lightning_autonet.enas.spaces import PretrainedSpace

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BASELINE, SEARCHED = "baseline", "searched"  # the entries of a job in a pretrained space
FROM_SCRATCH = "Retraining from fresh weights"
PARTS = ("model", "data", "trainer")
SEARCHES = ("enas", "uniform-search")
# Retraining has its own value for these, and takes every other Trainer setting from the search.
RETRAINING_TRAINER = {
    *("max_epochs", "min_epochs", "max_steps", "min_steps", "max_time", "limit_train_batches", "callbacks"),
    *("check_val_every_n_epoch", "val_check_interval", "accumulate_grad_batches"),
}
RETRAINING_DATA = ("batch_size", "augment", "window", "val_fraction")  # none of these can move the test split
FROM_THE_SEARCH = {"architecture", "space", "num_classes", "vocab_size", "in_channels", "image_size"}


class RetrainingMethod(Method):
    module = ENASRetrain

    def finish_stage(self, model: ENASRetrain, data: LightningDataModule, folder: Path) -> dict[str, Any]:
        if is_main_process():
            model.architecture.save(folder / ARCHITECTURE)
        return {}

    def draw(self, model: ENASRetrain) -> "Figure":
        return model.architecture.figure()

    def results(self, folder: Path) -> Results:
        return read_json(folder / RANKING)["summary"] if (folder / RANKING).exists() else {}

    def figures(self, model: ENASRetrain, data: LightningDataModule, folder: Path | None) -> dict[str, "Figure"]:
        figures = super().figures(model, data, folder)
        if folder is not None and (folder / RANKING).exists():
            search = read_json(folder / RANKING)
            figures |= {"Controller": plot_controller(search["history"])} if search["history"] else {}
            figures["Candidates"] = plot_candidates(search["candidates"], search["metric"])
        return figures

    def remarks(self, results: Results) -> list[str]:
        remark = (
            "The search/ score and the finalists' scores only rank candidates. The test/ scores, of the retrained "
            "network, are the result. The compare command shows whether the search beat chance."
        )
        lines = [f"{line[0].upper()}{line[1:]}." for line in self.summary(results)]
        return lines + ([remark] if "search/controller_updates" in results else [])

    def summary(self, results: Results) -> list[str]:
        if "delivered" not in results:
            return []
        winner = results["delivered"]
        ours, theirs = (results.get(f"{entry}/val/balanced_accuracy", 0) for entry in (SEARCHED, BASELINE))
        reason = "as keep_searched asks" if winner == SEARCHED and ours < theirs else "chosen on validation data"
        return [
            *(_describe_entry(entry, results) for entry in (SEARCHED, BASELINE)),
            f"delivered: the {winner} network, {reason} (balanced accuracy {ours:.1%} searched, {theirs:.1%} baseline)",
        ]


def _describe_entry(entry: str, results: Results) -> str:
    own = {name.removeprefix(f"{entry}/"): value for name, value in results.items() if name.startswith(f"{entry}/")}
    facts = [f"test accuracy {own['accuracy']:.1%}"] if "accuracy" in own else []
    facts += [f"{own['latency_ms']:.3g} ms"] if "latency_ms" in own else []
    facts += [f"{own['macs'] / 1e6:,.1f} million multiply-adds", f"{own['image_size']} pixels"]
    return f"{entry}{' (the whole network)' if entry == BASELINE else ''}: {', '.join(facts)}"


class ENASMethod(Method):
    module = ENASSearch
    name = "enas"
    sections = ("retrain",)
    study_options = ("random", "uniform", "mutations", "swaps")

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "--retrain.architecture",
            type=str | dict[str, Any] | None,
            help="Skip the ENAS search, and retrain this file or published name.",
        )
        parser.add_argument(
            "--retrain.baseline_size",
            type=int | None,
            help="In a pretrained space, the image side of the baseline, or 0 for none. By default the largest at "
            "which the whole network is within the budget.",
        )
        parser.add_argument(
            "--retrain.keep_searched",
            type=bool,
            default=False,
            help="Deliver the searched network even if the baseline does better on validation data.",
        )
        parser.add_class_arguments(ENASRetrain, "retrain.model", skip=set(FROM_THE_SEARCH), instantiate=False)
        inherited = set(inspect.signature(Trainer).parameters) - RETRAINING_TRAINER
        parser.add_class_arguments(Trainer, "retrain.trainer", skip=set(inherited), instantiate=False)
        parser.add_argument(
            "--retrain.data",
            type=dict[str, Any],
            default={},
            help=f"What differs in retraining, out of {', '.join(RETRAINING_DATA)}.",
        )
        parser.set_defaults({"retrain.trainer.max_epochs": 30})

    # Stages

    def prepare(self, config: Config) -> Config:
        """Match the architecture to ``init_from``. A retrained checkpoint brings its own, so nothing is searched."""
        given = config["retrain"]["architecture"]
        if is_pretrained(config) and isinstance(given, str) and not config["init_from"]:
            search = search_beside(Path(given))  # the file has only the choices; the search has the weights
            config = config | {"init_from": search and str(search)}
        if not config["init_from"]:
            return config
        checkpoint = read_checkpoint(config["init_from"])
        if header_of(checkpoint)["kind"] != ENASRetrain.kind:
            if given and not is_pretrained(config):
                raise InputError("retrain.architecture skips the search that init_from would start. Leave one out.")
            return config
        saved = checkpoint["hyper_parameters"]
        if given and _choices_of(given) != saved["architecture"]["choices"]:
            raise InputError("init_from has another architecture than retrain.architecture. Leave one out.")
        model = config["retrain"]["model"] | {"build_with": saved["build_with"]}
        return config | {"retrain": config["retrain"] | {"architecture": saved["architecture"], "model": model}}

    def plan(self, config: Config, saved: Config | None, make: Factory, alone: bool = False) -> Config:
        if not is_pretrained(config):
            return config
        return planned(config, saved, make, with_baseline=not (alone or config["retrain"]["architecture"]))

    def stages(self, config: Config, folder: Path) -> list[Stage]:
        retrain, inherits = config["retrain"], is_pretrained(config)
        if retrain["architecture"]:
            title = "Fine-tuning" if config["init_from"] or inherits else FROM_SCRATCH
            return [_retraining(config, retrain["architecture"], title)]
        # The budget counts the network as it will be retrained.
        search = merged(config, {"model": {"init_args": {"build_with": retrain["model"]["build_with"] or {}}}})
        searching = Stage(search, "Searching, with shared weights", "search", subfolder="search")
        if not inherits:
            return [searching, _retraining(config | {"init_from": None}, str(folder / ARCHITECTURE), FROM_SCRATCH)]

        heir = config | {"init_from": str(folder / SEARCH_CHECKPOINT)}
        last = _retraining(heir, str(folder / finalist_file(1)), "Fine-tuning the derived network")
        if not (side := retrain["baseline_size"]):
            return [searching, last]
        space = PretrainedSpace(**config["model"]["init_args"]["space"]["init_args"])
        if side not in space.sides():
            raise InputError(f"retrain.baseline_size is {side}. Choose from {space.sides()}, or raise max_size.")
        whole = Architecture(space, space.whole(side)).to_dict()
        first = _retraining(config, whole, f"Fine-tuning the whole network at {side} pixels, as the baseline")
        start = config["init_from"] or str(folder / BASELINE / "checkpoints" / "best.ckpt")
        return [
            replace(first, name=BASELINE, subfolder=BASELINE, entry=BASELINE),
            replace(searching, config=search | {"init_from": start}),
            replace(last, entry=SEARCHED),
        ]

    def winner(self, config: Config, entries: dict[str, Results], monitor: tuple[str, str]) -> str:
        return SEARCHED if config["retrain"]["keep_searched"] else super().winner(config, entries, monitor)

    def image_sides(self, config: Config, model: ENASSearch | ENASRetrain) -> Sequence[int] | None:
        if config["retrain"]["architecture"]:
            return None
        if isinstance(model.space, PretrainedSpace):
            return model.space.sides()
        return () if config["retrain"]["data"] else None

    def check(self, config: Config, model: ENASSearch | ENASRetrain, make: Factory) -> None:
        if isinstance(model.space, PretrainedSpace) and not (model.expects_weights or model.trained):
            model.space.initialized(DataSpec(0), None)  # downloads the weights now, or says how to supply them
        if config["retrain"]["architecture"]:
            return
        search = model if isinstance(model, ENASSearch) else make(config | {"init_from": None}, "model")
        example = _retraining_of(config, search.random_architecture(random.Random(0))) | {"init_from": None}
        retrained, _, _ = (make(self.stages(example, Path())[0].config, part) for part in PARTS)
        if is_main_process() and (spec := getattr(data := make(config, "data"), "spec", None)):
            retrained.task.prepare(spec, "cpu")  # checks class_weight
            if search is not model:  # missing validation data must not wait for the baseline's training
                held_out_batches(data.val_dataloader())

    def finish_stage(self, model: ENASSearch, data: LightningDataModule, folder: Path) -> dict[str, Any]:
        say(f"Deriving the best of {model.candidates} candidates")
        model.derive(data.val_dataloader(), training=data.train_dataloader())
        if is_main_process():
            save_search(model, folder)
        return {"candidates": [asdict(c) | {"choices": json.dumps(c.choices)} for c in model.ranking]}

    def draw(self, model: ENASSearch) -> "Figure":
        return model.architecture_of(model.likeliest()).figure()

    # Studies

    def trials(self, config: Config, study: Config, make: Factory) -> list[Trial]:
        if config["retrain"]["architecture"]:
            raise InputError("compare judges a search, but this job retrains a given architecture. Use run for that.")
        for old, new in study["swaps"].items():
            decisions_between(make(config, "model").space, old, new)
        return [Trial("enas", merged(config, {"retrain": {"keep_searched": True}}))]

    def baselines(self, trial: Trial, study: Config, make: Factory) -> list[Trial]:
        search, trials = make(trial.config, "model", trial.folder / SEARCH_CHECKPOINT), []
        if "delivered" in trial.results:
            folder = trial.folder / BASELINE
            trials.append(Trial(BASELINE, trial.config, folder, read_json(folder / "results.json")))
        if study["uniform"]:  # at equal cost: it may score as many more candidates as the controller had rewards
            candidates = search.candidates + search.updates_done * search.controller.settings.samples
            uniform = {"model": {"init_args": {"uniform_warmup": 1.0, "candidates": candidates}}}
            trials.append(Trial("uniform-search", merged(trial.config, uniform)))

        rng = random.Random(seed_from(trial.seed, "baselines"))
        derived = Architecture.load(trial.folder / ARCHITECTURE, search.space)
        drawn = search.budget().around(derived.choices).random_children(study["random"], rng)
        others = [("random", search.architecture_of(choices)) for choices in drawn]
        others += [("mutation", mutate(derived, rng)) for _ in range(study["mutations"])]
        others += [(f"{old} to {new}", swap_operation(derived, old, new)) for old, new in study["swaps"].items()]
        # In a pretrained space they inherit the same shared weights and teacher, so only the choices differ.
        alike = trial.config | {"init_from": str(trial.folder / SEARCH_CHECKPOINT) if search.space.whole() else None}
        return trials + [Trial(arm, _retraining_of(alike, other)) for arm, other in others]

    def conclusions(self, trials: Sequence[Trial], metric: str, make: Factory) -> tuple[Results, list[str]]:
        """Kendall's tau between shared-weight and retrained scores, averaged over each kind of search's seeds."""
        results: Results = {}
        lines = []
        trials = [trial for trial in trials if trial.arm != BASELINE]
        for arm in filter({trial.arm for trial in trials}.__contains__, SEARCHES):
            taus = [_kendall_tau(trial, trials, metric, make) for trial in trials if trial.arm == arm]
            defined = [tau for tau in taus if not math.isnan(tau)]  # all scores equal leaves no ranking
            results[f"search/kendall_tau/{arm}"] = fmean(defined) if defined else None
            shown = f"{fmean(defined):.2f}" if defined else "undefined"
            lines.append(f"Kendall tau, {arm} weights against retraining: {shown} over {len(trials)} architectures")
        return results | {"search/kendall_tau_architectures": len(trials)}, lines


def _choices_of(architecture: str | dict[str, Any]) -> dict[str, Any]:
    if isinstance(architecture, dict):
        return architecture.get("choices", {})
    path = Path(architecture).expanduser()  # a file may be of the user's own space, which is not at hand
    return (read_json(path) if path.is_file() else Architecture.load(architecture).to_dict()).get("choices", {})


def _retraining(config: Config, architecture: str | dict[str, Any], title: str) -> Stage:
    retrain, search_arguments = config["retrain"], config["model"]["init_args"]
    if unknown := set(retrain["data"]) - set(RETRAINING_DATA):
        raise InputError(f"retrain.data can change {', '.join(RETRAINING_DATA)}, but not {unknown.pop()}.")
    arguments = retrain["model"] | {
        "architecture": architecture,
        "space": search_arguments.get("space"),
        "class_weight": retrain["model"]["class_weight"] or search_arguments.get("class_weight"),
    }
    changes = {"model": {"class_path": "lightning_autonet.ENASRetrain", "init_args": arguments}}
    changes |= {"data": {"init_args": retrain["data"]}} if retrain["data"] else {}
    trainer = config["trainer"] | retrain["trainer"]
    return Stage(merged(config, changes) | {"trainer": trainer}, title, section=("retrain", "model"))


def _retraining_of(config: Config, architecture: Architecture) -> Config:
    """Return a config that skips the search and retrains this architecture.

    ``build_with`` is cleared, since the architecture has those settings already and may have changed one on purpose.
    """
    model = config["retrain"]["model"] | {"build_with": None}
    return config | {"retrain": config["retrain"] | {"architecture": architecture.to_dict(), "model": model}}


def _kendall_tau(searched: Trial, trials: Sequence[Trial], metric: str, make: Factory) -> float:
    search = make(searched.config, "model", searched.folder / SEARCH_CHECKPOINT)
    search.to(make(searched.config, "trainer").strategy.root_device)
    validation = make(searched.config, "data").val_dataloader()
    architectures = [Architecture.load(trial.folder / ARCHITECTURE, search.space) for trial in trials]
    shared = [search.score(architecture.choices, validation) for architecture in architectures]
    return kendalltau(shared, [trial.results[metric] for trial in trials]).statistic
