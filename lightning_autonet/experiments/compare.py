"""The same job over several seeds, beside its baselines. A study is a list of trials, each a plain configuration."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from lightning_autonet.core.console import is_main_process, say
from lightning_autonet.core.drawing import save_figure
from lightning_autonet.core.errors import InputError, require_between
from lightning_autonet.core.files import write_json, write_records
from lightning_autonet.core.method import Config, Trial, merged
from lightning_autonet.experiments.cluster import Cluster
from lightning_autonet.experiments.factory import ObjectFactory, class_of
from lightning_autonet.experiments.folder import RunFolder
from lightning_autonet.experiments.job import ConfigSource, Job
from lightning_autonet.experiments.quiet import quietly
from lightning_autonet.experiments.result import Result
from lightning_autonet.experiments.resuming import require_same_study, saying_how_to_resume
from lightning_autonet.experiments.scoring import model_and_data
from lightning_autonet.experiments.stopping import stoppable
from lightning_autonet.experiments.trials import Pool, Schedule
from lightning_autonet.experiments.workers import Workers
from lightning_autonet.randwire.graphs import Wiring
from lightning_autonet.randwire.network import Operation
from lightning_autonet.report.study import plot_study, summarize_arms, table, verdict, write_study_page

MAX_REPEATS = 1000
MAX_WORKERS = 1024
OF_EVERY_METHOD = ("seeds", "workers", "cluster", "resources")


@dataclass(frozen=True)
class Study:
    """What to compare.

    Args:
        seeds: Repeats of everything, with seeds counting up from seed_everything.
        random: ENAS: random architectures, of the derived one's cost, to retrain for each seed.
        uniform: ENAS: also search with no controller, by drawing children uniformly.
        mutations: ENAS: copies of each derived architecture to retrain with one choice changed.
        swaps: ENAS: operations to replace throughout each derived architecture, at equal size, as {old: new}.
        generators: RandWire: random graph models to compare, in place of the job's own.
        operations: RandWire: node operations to compare. Set the model's target_macs to give them equal cost.
        workers: Trials to run side by side, each with a share of the threads and one of the Trainer's GPUs.
        cluster: Submit each trial as a job through submitit: to "slurm", or to "local" as a rehearsal on this machine.
        resources: What each such job asks for, by submitit's names, as {slurm_partition: gpu, gpus_per_node: 1}.
    """

    seeds: int = 3
    random: int = 2
    uniform: bool = True
    mutations: int = 0
    swaps: dict[str, str] = field(default_factory=dict)
    generators: list[Wiring] = field(default_factory=list)
    operations: list[Operation] = field(default_factory=list)
    workers: int = 1
    cluster: Literal["slurm", "local"] | None = None
    resources: dict[str, Any] = field(default_factory=dict)


def compare(
    config: ConfigSource | Sequence[ConfigSource] | None = None, overrides: Mapping[str, Any] | None = None
) -> Result:
    """Run a job over several seeds beside its baselines, and say which won, as the ``compare`` command does.

    For ENAS the baselines are random architectures of equal cost, and a search with no controller. For RandWire, the
    study's options name the graph models or operations to compare.

    Args:
        config: As for ``run``.
        overrides: As for ``run``, with the study's options as "study.NAME". "ckpt_path" resumes a study.

    Returns:
        A ``Result`` with each arm's mean score and its 95% interval, and a verdict against each baseline.

    Example:
        >>> small = {"trainer.max_epochs": 1, "model.channels": 8, "model.nodes": 5}
        >>> study = compare("randwire/folder", small | {"data.root": "photos", "study.seeds": 2})
        >>> study.results["WattsStrogatz(k=2, p=0.75)/runs"]
        2
    """
    with quietly():
        return compare_job(Job.parse(config, overrides, Study))


@stoppable()
def compare_job(job: Job) -> Result:
    job = job.after_requeue()
    method, make, study = job.method, ObjectFactory(), job.config["study"]
    _check_options(job)
    config = method.prepare({name: value for name, value in job.config.items() if name != "study"})
    begun = RunFolder.around(Path(job.ckpt_path).expanduser()) if job.ckpt_path else None
    config = method.plan(config, begun.saved_config() if begun else None, make)
    job = job.with_config(method.plan(job.config, config, make))
    seeds = range(config["seed_everything"], config["seed_everything"] + study["seeds"])
    planned = [method.trials(config | {"seed_everything": seed}, study, make) for seed in seeds]
    model, data, _ = model_and_data(Job(planned[0][0].config), make)  # what would fail in a trial is refused now
    if is_main_process():
        data.prepare_data()
        if hasattr(data, "splits") and not len(data.splits.get("test", ())):
            raise _no_test_data()

    pool, folder = _pool_of(job, make), _folder_of(job)
    job.save(folder)
    schedule = Schedule(folder, job.wandb, lambda trial: method.baselines(trial, study, make))
    with saying_how_to_resume("compare", folder):
        if pool is None:
            trials = schedule.in_turn(planned, make)
        else:
            with closing(pool):
                trials = schedule.side_by_side(planned, pool)
    if study["cluster"]:  # this machine need not have the cluster's devices
        here = {"trainer": {"accelerator": "cpu", "devices": 1, "num_nodes": 1, "strategy": "auto", "precision": None}}
        trials = [replace(trial, config=merged(trial.config, here)) for trial in trials]
    own_arms = {trial.arm for repeat in planned for trial in repeat}
    return _conclude(job, trials, own_arms, schedule.folder, model.monitor[1], make)


def _check_options(job: Job) -> None:
    study = job.config["study"]
    require_between(1, MAX_REPEATS, seeds=study["seeds"])
    require_between(0, MAX_REPEATS, random=study["random"], mutations=study["mutations"])
    require_between(1, MAX_WORKERS, workers=study["workers"])
    if study["cluster"] and study["workers"] > 1:
        raise InputError("With study.cluster the scheduler decides how many trials run. Set study.workers to 1.")
    for name, default in asdict(Study()).items():
        if name not in (*OF_EVERY_METHOD, *job.method.study_options) and study[name] and study[name] != default:
            raise InputError(f"study.{name} does not apply to {class_of(job.config, 'model').kind}. Leave it out.")


def _no_test_data() -> InputError:
    return InputError("A comparison needs test data, but there is none. Set the data's test_fraction above 0.")


def _folder_of(job: Job) -> RunFolder:
    if job.ckpt_path is None:
        return RunFolder.create(job.config["trainer"]["default_root_dir"], "compare")
    folder = RunFolder.around(Path(job.ckpt_path).expanduser())
    if folder is None or "study" not in (folder.saved_config() or {}):
        raise InputError(f"{job.ckpt_path} is not the folder of a study. Give the folder that compare made.")
    require_same_study(folder, job)
    return folder


def _pool_of(job: Job, make: ObjectFactory) -> Pool | None:
    """Return the workers or the cluster that will run the trials, or None if they run in this process."""
    study = job.config["study"]
    if study["workers"] == 1 and not study["cluster"]:
        return None
    if own := re.search(r'"(__main__\.[\w.]+)"', json.dumps(job.config)):
        raise InputError(f"Other processes cannot import {own[1]}. Move it from the script or notebook to a module.")
    if study["cluster"]:
        return Cluster(study["cluster"], study["resources"], job.config["trainer"])
    return Workers(study["workers"], make.trainer(job.config))


def _conclude(
    job: Job, trials: list[Trial], own_arms: set[str], folder: RunFolder, mode: str, make: ObjectFactory
) -> Result:
    scores = trials[0].results
    metric = next((name for name in ("test/accuracy", "test/perplexity", *scores) if _is_test(name, scores)), None)
    if metric is None:
        raise _no_test_data()
    arms = summarize_arms(trials, metric)
    results = {f"{arm['arm']}/{name}": value for arm in arms for name, value in arm.items() if name != "arm"}
    further, lines = job.method.conclusions(trials, metric, make)
    for other in dict.fromkeys(trial.arm for trial in trials if trial.arm not in own_arms):
        further[f"verdict/{other}"] = verdict(trials, trials[0].arm, other, metric, mode)
        lines.append(further[f"verdict/{other}"])
    results |= further
    if is_main_process():
        runs, figure = folder.path / "runs.csv", plot_study(trials, metric)
        write_records(runs, [{"arm": t.arm, "seed": t.seed, "folder": t.folder.name, **t.results} for t in trials])
        save_figure(figure, folder.path / "comparison.svg")
        write_study_page(folder.report, arms, metric, lines, figure)
        write_json(folder.results, results)
        with job.tracked("compare", folder) as tracker:
            tracker.summary(results)
            tracker.table("results", arms)
            tracker.files([runs, folder.path / "comparison.svg"])
    say(table(arms, metric), *lines, f"files: {folder.path}")
    best = _best_in_validation([trial for trial in trials if trial.arm in own_arms], metric, mode)
    return Result(results, folder.path, model_and_data(Job(best.config, str(best.folder)), make)[0].eval())


def _is_test(name: str, scores: Config) -> bool:
    return name in scores and name.startswith("test/")


def _best_in_validation(trials: list[Trial], metric: str, mode: str) -> Trial:
    name = metric.replace("test/", "val/")
    return (max if mode == "max" else min)(trials, key=lambda trial: trial.results.get(name, 0))
