"""ENAS as a whole job: search, derive and retrain; and the baselines that show whether the search beat chance."""

import inspect
import json
import math
import random
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from jsonargparse import ArgumentParser
from lightning import LightningDataModule, Trainer
from scipy.stats import kendalltau

from lightning_autonet.core.checkpoints import header_of, read_checkpoint
from lightning_autonet.core.console import is_main_process, say
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.files import read_json, write_json
from lightning_autonet.core.method import Config, Factory, Method, Results, Stage, Trial, merged
from lightning_autonet.core.seeding import seed_from
from lightning_autonet.enas.architecture import Architecture
from lightning_autonet.enas.figures import plot_candidates, plot_controller
from lightning_autonet.enas.mutations import decisions_between, mutate, swap_operation
from lightning_autonet.enas.retrain import ENASRetrain
from lightning_autonet.enas.search import ENASSearch

if TYPE_CHECKING:
    from matplotlib.figure import Figure

ARCHITECTURE, RANKING, SEARCH_CHECKPOINT = "architecture.json", "search/ranking.json", "search/checkpoints/last.ckpt"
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
            "The search/ score uses shared weights and only ranks candidates. The test/ scores, of the network "
            "retrained from fresh weights, are the result. The compare command shows whether the search beat chance."
        )
        return [remark] if "search/controller_updates" in results else []


class ENASMethod(Method):
    module = ENASSearch
    name = "enas"
    sections = ("retrain",)
    study_options = ("random", "mutations", "swaps")

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "--retrain.architecture",
            type=str | dict[str, Any] | None,
            help="Skip the ENAS search, and retrain this file or published name.",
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
        """A retrained checkpoint to start from brings its architecture, so there is nothing to search for."""
        if not config["init_from"]:
            return config
        checkpoint, given = read_checkpoint(config["init_from"]), config["retrain"]["architecture"]
        if header_of(checkpoint)["kind"] != ENASRetrain.kind:
            if given:
                raise InputError("retrain.architecture skips the search that init_from would start. Leave one out.")
            return config
        saved = checkpoint["hyper_parameters"]
        if given and _choices_of(given) != saved["architecture"]["choices"]:
            raise InputError("init_from has another architecture than retrain.architecture. Leave one out.")
        model = config["retrain"]["model"] | {"build_with": saved["build_with"]}
        return config | {"retrain": config["retrain"] | {"architecture": saved["architecture"], "model": model}}

    def stages(self, config: Config, folder: Path) -> list[Stage]:
        retrain, search_arguments = config["retrain"], config["model"]["init_args"]
        if unknown := set(retrain["data"]) - set(RETRAINING_DATA):
            raise InputError(f"retrain.data can change {', '.join(RETRAINING_DATA)}, but not {unknown.pop()}.")
        arguments = retrain["model"] | {
            "architecture": retrain["architecture"] or str(folder / ARCHITECTURE),
            "space": search_arguments.get("space"),
            "class_weight": retrain["model"]["class_weight"] or search_arguments.get("class_weight"),
        }
        changes = {"model": {"class_path": "lightning_autonet.ENASRetrain", "init_args": arguments}}
        changes |= {"data": {"init_args": retrain["data"]}} if retrain["data"] else {}
        retraining = merged(config, changes) | {"trainer": config["trainer"] | retrain["trainer"]}
        title = "Fine-tuning" if retrain["architecture"] and config["init_from"] else "Retraining from fresh weights"
        if retrain["architecture"]:
            return [Stage(retraining, title, section=("retrain", "model"))]
        # The budget counts the network as it will be retrained.
        search = merged(config, {"model": {"init_args": {"build_with": retrain["model"]["build_with"] or {}}}})
        return [
            Stage(search, "Searching, with shared weights", "search", subfolder="search"),
            Stage(retraining | {"init_from": None}, title, section=("retrain", "model")),
        ]

    def check(self, config: Config, model: ENASSearch | ENASRetrain, make: Factory) -> None:
        if isinstance(model, ENASSearch):
            retraining = self.stages(_retraining_of(config, model.random_architecture(random.Random(0))), Path())[0]
            retrained, _, _ = (make(retraining.config | {"init_from": None}, part) for part in PARTS)
            if is_main_process() and (spec := getattr(make(config, "data"), "spec", None)):
                retrained.task.prepare(spec, "cpu")  # which checks class_weight

    def finish_stage(self, model: ENASSearch, data: LightningDataModule, folder: Path) -> dict[str, Any]:
        say(f"Deriving the best of {model.candidates} candidates")
        architecture = model.derive(data.val_dataloader())
        if is_main_process():
            save_ranking(model, folder / RANKING)
            architecture.save(folder / ARCHITECTURE)
        return {"candidates": [asdict(c) | {"choices": json.dumps(c.choices)} for c in model.ranking]}

    def draw(self, model: ENASSearch) -> "Figure":
        return model.architecture_of(model.likeliest()).figure()

    # Studies

    def trials(self, config: Config, study: Config, make: Factory) -> list[Trial]:
        if config["retrain"]["architecture"]:
            raise InputError("compare judges a search, but this job retrains a given architecture. Use run for that.")
        for old, new in study["swaps"].items():
            decisions_between(make(config, "model").space, old, new)
        return [Trial("enas", config)]

    def baselines(self, trial: Trial, study: Config, make: Factory) -> list[Trial]:
        search = make(trial.config, "model", trial.folder / SEARCH_CHECKPOINT)
        # Equal cost: the uniform search may score as many more candidates as the controller had rewards.
        candidates = search.candidates + search.updates_done * search.controller.settings.samples
        uniform = merged(trial.config, {"model": {"init_args": {"uniform_warmup": 1.0, "candidates": candidates}}})

        rng, budget = random.Random(seed_from(trial.seed, "baselines")), search.budget()
        derived = Architecture.load(trial.folder / ARCHITECTURE, search.space)
        drawn = [budget.shrink(search.space.random_choices(rng), rng) for _ in range(study["random"])]
        others = [("random", search.architecture_of(choices)) for choices in drawn]
        others += [("mutation", mutate(derived, rng)) for _ in range(study["mutations"])]
        others += [(f"{old} to {new}", swap_operation(derived, old, new)) for old, new in study["swaps"].items()]
        fresh = trial.config | {"init_from": None}
        return [Trial("uniform-search", uniform), *(Trial(arm, _retraining_of(fresh, other)) for arm, other in others)]

    def conclusions(self, trials: Sequence[Trial], metric: str, make: Factory) -> tuple[Results, list[str]]:
        """Kendall's tau between shared-weight and retrained scores, averaged over each kind of search's seeds."""
        results: Results = {}
        lines = []
        for arm in SEARCHES:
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


def _retraining_of(config: Config, architecture: Architecture) -> Config:
    """An architecture of the search has the retraining's settings in it, unless it has changed one on purpose."""
    model = config["retrain"]["model"] | {"build_with": None}
    return config | {"retrain": config["retrain"] | {"architecture": architecture.to_dict(), "model": model}}


def _kendall_tau(searched: Trial, trials: Sequence[Trial], metric: str, make: Factory) -> float:
    search = make(searched.config, "model", searched.folder / SEARCH_CHECKPOINT)
    search.to(make(searched.config, "trainer").strategy.root_device)
    validation = make(searched.config, "data").val_dataloader()
    architectures = [Architecture.load(trial.folder / ARCHITECTURE, search.space) for trial in trials]
    shared = [search.score(architecture.choices, validation) for architecture in architectures]
    return kendalltau(shared, [trial.results[metric] for trial in trials]).statistic


def save_ranking(search: ENASSearch, path: Path) -> None:
    summary = {search.monitor[0]: search.ranking[0].final_score, "search/controller_updates": search.updates_done}
    candidates = [asdict(candidate) for candidate in search.ranking]
    write_json(
        path, {"metric": search.task.metric, "summary": summary, "candidates": candidates, "history": search.history}
    )
