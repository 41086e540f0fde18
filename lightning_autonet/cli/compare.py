"""The same job over several seeds, beside its baselines."""

import math
import random
import re
from dataclasses import dataclass, field, is_dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from scipy.stats import kendalltau

from lightning_autonet.cli.folder import RunFolder, is_main_process
from lightning_autonet.cli.job import Job
from lightning_autonet.cli.recording import write_csv
from lightning_autonet.cli.run import run, say
from lightning_autonet.core.errors import InputError, require_at_least
from lightning_autonet.core.files import read_json, write_json
from lightning_autonet.core.seeding import seed_from
from lightning_autonet.enas.architecture import Architecture
from lightning_autonet.enas.mutations import decisions_between, mutate, swap_operation
from lightning_autonet.enas.search import ENASSearch
from lightning_autonet.randwire.graphs import Wiring
from lightning_autonet.randwire.module import RandWire, RandWireGenerator
from lightning_autonet.randwire.network import Operation
from lightning_autonet.report.figures import save_figure
from lightning_autonet.report.study import Trial, plot_study, summarize_arms, table, verdict

SEARCHES = ("enas", "uniform-search")


@dataclass(frozen=True)
class Study:
    """What to compare.

    Args:
        seeds: Repeats of everything, with seeds counting up from seed_everything.
        random: ENAS: random architectures to retrain for each seed.
        mutations: ENAS: copies of each derived architecture to retrain with one choice changed.
        swaps: ENAS: operations to replace throughout each derived architecture, at equal size, as {old: new}.
        generators: RandWire: random graph models to compare, in place of the job's own.
        operations: RandWire: node operations to compare. Set the model's target_macs to give them equal cost.
    """

    seeds: int = 3
    random: int = 2
    mutations: int = 0
    swaps: dict[str, str] = field(default_factory=dict)
    generators: list[Wiring] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)

    def __post_init__(self) -> None:
        require_at_least(1, seeds=self.seeds)
        require_at_least(0, random=self.random, mutations=self.mutations)


def compare(job: Job, study: Study = Study(), ckpt_path: str | None = None) -> None:
    """Run a job over several seeds beside its baselines, and say which won.

    Args:
        job: The configuration to repeat.
        study: What to compare.
        ckpt_path: The folder of an interrupted study, to go on without repeating its finished runs.
    """
    model = job.model()
    if not isinstance(model, RandWire) and (study.generators or study.operations):
        raise InputError("study.generators and study.operations compare RandWire networks. Leave them out.")
    if isinstance(model, RandWire):  # what would fail in a later run is refused before the first
        for wiring in study.generators:
            RandWireGenerator(wiring).graphs(model.layout)
    if isinstance(model, ENASSearch):
        for old, new in study.swaps.items():
            decisions_between(model.space, old, new)
    if is_main_process():
        job.data().prepare_data()
    folder = (
        RunFolder.around(Path(ckpt_path))
        if ckpt_path
        else RunFolder.create(job.config.trainer.default_root_dir, "compare")
    )
    if folder is None:
        raise InputError(f"{ckpt_path} is not the folder of a study. Give the folder that compare made.")
    job.save(folder, "study")

    comparison = _Comparison(folder)
    for number in range(study.seeds):
        say(f"Repeat {number + 1} of {study.seeds}")
        seed = job.config.seed_everything + number
        repeat = job.changed({"seed_everything": seed, "generator": {"seed": job.config.generator.seed + seed}})
        if isinstance(model, ENASSearch):
            _enas_arms(comparison, repeat, study)
        elif isinstance(model, RandWire):
            _randwire_arms(comparison, repeat, study)
        else:
            comparison.run(model.kind, repeat)
    if is_main_process():
        _conclude(comparison, job, model.monitor)


class _Comparison:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self.trials: list[Trial] = []

    def run(self, arm: str, job: Job, architecture: Architecture | None = None) -> RunFolder:
        seed = job.config.seed_everything
        repeats = sum(trial.arm == arm and trial.seed == seed for trial in self.trials)
        name = re.sub(r"[^\w.=]+", "-", arm).strip("-")
        folder = RunFolder(self.folder.path / f"{name}-seed{seed}{f'-{repeats + 1}' if repeats else ''}")
        if folder.results.exists():
            results = read_json(folder.results)
        else:
            say(f"== {folder.path.name}")
            if architecture is not None:
                job = job.changed({"retrain": {"architecture": str(folder.architecture)}})
            job.save(folder)
            results = run(job, folder, folder.latest_checkpoint(), architecture)
        self.trials.append(Trial(arm, seed, folder.path, results))
        return folder


def _enas_arms(comparison: _Comparison, job: Job, study: Study) -> None:
    folder = comparison.run("enas", job)
    search = job.model(folder.search.last)
    assert isinstance(search, ENASSearch)
    # Equal cost: the uniform search may score as many more candidates as the controller had rewards.
    candidates = search.candidates + search.updates_done * search.controller.settings.samples
    uniform = {"model": {"init_args": {"uniform_warmup": 1.0, "candidates": candidates}}}
    comparison.run("uniform-search", job.changed(uniform))

    rng, budget = random.Random(seed_from(job.config.seed_everything, "baselines")), search.budget()
    derived = Architecture.load(folder.architecture, search.space)
    for _ in range(study.random):
        comparison.run("random", job, search.architecture_of(budget.shrink(search.space.random_choices(rng), rng)))
    for _ in range(study.mutations):
        comparison.run("mutation", job, mutate(derived, rng))
    for old, new in study.swaps.items():
        comparison.run(f"{old} to {new}", job, swap_operation(derived, old, new))


def _randwire_arms(comparison: _Comparison, job: Job, study: Study) -> None:
    wirings = zip(study.generators, job.config.study.generators, strict=True)
    for wiring, described in list(wirings) or [(job.make("generator").wiring, job.config.generator.wiring)]:
        name = repr(wiring) if is_dataclass(wiring) else type(wiring).__name__
        wired = job.changed({})
        wired.config.generator.wiring = described
        for operation in study.operations:
            comparison.run(f"{name} {operation}", wired.changed({"model": {"init_args": {"operation": operation}}}))
        if not study.operations:
            comparison.run(name, wired)


def _rank_correlations(trials: list[Trial], job: Job, metric: str) -> dict[str, Any]:
    """Kendall's tau between shared-weight and retrained scores, averaged over each kind of search's seeds."""
    validation, results = job.data().val_dataloader(), {}
    for arm in SEARCHES:
        taus = []
        for searched in (trial for trial in trials if trial.arm == arm):
            search = job.model(RunFolder(searched.folder).search.last)
            assert isinstance(search, ENASSearch)
            search.to(job.trainer(search).strategy.root_device)
            architectures = [Architecture.load(RunFolder(trial.folder).architecture, search.space) for trial in trials]
            shared = [search.score(architecture.choices, validation) for architecture in architectures]
            taus.append(kendalltau(shared, [trial.results[metric] for trial in trials]).statistic)
        defined = [tau for tau in taus if not math.isnan(tau)]  # all scores equal leaves no ranking
        results[f"search/kendall_tau/{arm}"] = fmean(defined) if defined else None
    return results | {"search/kendall_tau_architectures": len(trials)}


def _conclude(comparison: _Comparison, job: Job, monitor: tuple[str, str]) -> None:
    trials, folder = comparison.trials, comparison.folder.path
    metric, mode = f"test/{monitor[0].split('/')[1]}", monitor[1]
    if metric not in trials[0].results:
        raise InputError("A comparison needs test data, but there is none. Set the data's test_fraction above 0.")
    arms = summarize_arms(trials, metric)
    results = {f"{arm['arm']}/{name}": value for arm in arms for name, value in arm.items() if name != "arm"}
    lines = [table(arms, metric)]
    if job.kind == "ENASSearch":
        results |= _rank_correlations(trials, job, metric)
        for arm in SEARCHES:
            tau = results[f"search/kendall_tau/{arm}"]
            shown = "undefined" if tau is None else f"{tau:.2f}"
            lines.append(f"Kendall tau, {arm} weights against retraining: {shown} over {len(trials)} architectures")
        for other in dict.fromkeys(trial.arm for trial in trials if trial.arm != "enas"):
            results[f"verdict/{other}"] = verdict(trials, "enas", other, metric, mode)
            lines.append(results[f"verdict/{other}"])
    write_csv(
        folder / "runs.csv", [{"arm": t.arm, "seed": t.seed, "folder": t.folder.name, **t.results} for t in trials]
    )
    save_figure(plot_study(trials, metric), folder / "comparison.svg")
    write_json(comparison.folder.results, results)
    with job.tracked("compare", comparison.folder, "study") as tracker:
        tracker.summary(results)
        tracker.table("results", arms)
        tracker.files([folder / "runs.csv", folder / "comparison.svg"])
    print("\n".join([*lines, f"files: {folder}"]))
