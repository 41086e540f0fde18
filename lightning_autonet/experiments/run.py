"""The whole job: each of a method's stages, then the test and the report."""

import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer

from lightning_autonet.core.checkpoints import checked_header, read_checkpoint
from lightning_autonet.core.console import is_main_process, say
from lightning_autonet.core.errors import InputError
from lightning_autonet.core.files import read_json, replacing, spreadsheet_text, write_csv, write_json
from lightning_autonet.core.method import Method, Results, Stage
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.core.seeding import seed_from
from lightning_autonet.core.sizing import data_request
from lightning_autonet.core.split_record import SplitRecord
from lightning_autonet.data.batches import BatchedDataModule
from lightning_autonet.data.image_base import ImageDataModuleBase
from lightning_autonet.data.scans import Scans
from lightning_autonet.experiments import resuming
from lightning_autonet.experiments.factory import ObjectFactory, class_of
from lightning_autonet.experiments.folder import RunFolder
from lightning_autonet.experiments.job import ConfigSource, Job
from lightning_autonet.experiments.measuring import as_entry, costs_of, describe_costs
from lightning_autonet.experiments.quiet import quietly
from lightning_autonet.experiments.recording import Checkpoints, MetricsFile, describe_device
from lightning_autonet.experiments.result import Result
from lightning_autonet.experiments.stopping import StopBetweenSteps, stoppable
from lightning_autonet.experiments.tracking import Tracker
from lightning_autonet.report.evaluation import Evaluation, evaluate
from lightning_autonet.report.page import write_page
from lightning_autonet.report.summary import describe_scores


def run(
    config: ConfigSource | Sequence[ConfigSource] | None = None, overrides: Mapping[str, Any] | None = None
) -> Result:
    """Do a whole job, as the ``run`` command does: search if need be, train, test the best checkpoint, and report.

    Args:
        config: A preset's name, a YAML file or a dictionary; or several, of which the later override the earlier.
        overrides: Options by their names on the command line, without the dashes. "ckpt_path" resumes a run.

    Returns:
        A ``Result`` with the scores, the tested model, and the new folder that holds the checkpoints and the report.

    Example:
        >>> result = run("randwire/folder", {"data.root": "photos", "trainer.max_epochs": 1, "model.nodes": 5})
        >>> 0 <= result.results["test/accuracy"] <= 1
        True
    """
    with quietly():
        return run_job(Job.parse(config, overrides))


@stoppable()
def run_job(job: Job) -> Result:
    execution = Execution(job.after_requeue())
    with resuming.saying_how_to_resume("run", execution.folder):
        result = execution.run()
    say(*summarize(result))
    return result


@stoppable()
def fit_job(job: Job) -> None:
    """Train one stage, with no test or report: the first stage, or the one that wrote the job's checkpoint."""
    execution = Execution(job.after_requeue(), alone=True)
    with resuming.saying_how_to_resume("fit", execution.folder), execution.tracked("fit") as tracker:
        execution.fit(tracker)
        tracker.files(filter(Path.exists, [execution.stage_folder.best]))
    say(f"files: {execution.folder.path}")


class Execution:
    """A job on its way through its stages. Making one refuses bad settings and data before any file is written."""

    def __init__(
        self, job: Job, folder: RunFolder | None = None, make: ObjectFactory | None = None, alone: bool = False
    ) -> None:
        self.started, self.make = time.monotonic(), make or ObjectFactory()
        self.checkpoint = Path(job.ckpt_path).expanduser() if job.ckpt_path else None
        folder = folder or (RunFolder.around(self.checkpoint) if self.checkpoint else None)
        saved = folder.saved_config() if folder else None
        self.job = job.with_config(job.method.plan(job.prepared(), saved, self.make, alone))
        self.folder, self.place = folder or RunFolder(Path()), 0
        if folder is not None:
            self._find_checkpoint()
        if self.checkpoint is not None:
            self.place = resuming.stage_of(self.checkpoint, self.stages)
            self.job = resuming.with_settings_of(self.checkpoint, self.job, self.stage)
            self.job = resuming.with_draws_of(RunFolder.around(self.checkpoint), self.job)

        self.job.seed()
        self.model = self.make.model(self.stage.config, self.checkpoint)
        if self.make.scans is None and (sides := job.method.image_sides(self.job.config, self.model)) is not None:
            self.make.scans = Scans(sides)
        self.data = self.make.data(self.stage.config)
        with torch.random.fork_rng([]):
            say(describe_device(self.make.trainer(self.stage.config)))
            source = self.checkpoint or self.stage.config["init_from"]
            resuming.recover_split(self.model, source, self.stage.config, self.make)
            self._read_data()
            job.method.check(self.job.config, self.model, self.make)
        self.data = self.make.data(self.stage.config)  # reseeds the order of its batches, whatever the check did
        name = job.method.name or class_of(job.config, "model").kind.lower()
        self.folder = folder or RunFolder.create(job.config["trainer"]["default_root_dir"], name)
        self.job.save(self.folder)

    def _find_checkpoint(self) -> None:
        """If the job names a run folder, or the last checkpoint of a stage, resume from the run's latest checkpoint."""
        if "study" in (self.folder.saved_config() or {}):
            raise InputError(f"{self.folder.path} is the folder of a study. Go on with it by compare.")
        ends = [self.folder.stage(stage.subfolder).last.absolute() for stage in self.stages]
        ends += [self.folder.best.absolute()] if self.stages[-1].entry else []  # it may be an earlier stage's
        if self.checkpoint is None or self.checkpoint.is_dir() or self.checkpoint.absolute() in ends:
            self.checkpoint = resuming.latest_checkpoint(self.stages, self.folder) or (
                None if self.checkpoint is None or self.checkpoint.is_dir() else self.checkpoint
            )
        if self.checkpoint is not None and self.folder.best.exists():
            read_checkpoint(self.folder.best)  # a damaged one is refused now, not after the training

    @property
    def stages(self) -> list[Stage]:
        return self.job.method.stages(self.job.config, self.folder.path)

    @property
    def stage(self) -> Stage:
        return self.stages[self.place]

    @property
    def stage_folder(self) -> RunFolder:
        return self._folder_of(self.stage)

    def _folder_of(self, stage: Stage) -> RunFolder:
        return (
            self.folder.stage(stage.subfolder)
            if stage.subfolder
            else RunFolder(self.folder.path, stage.entry or "best")
        )

    def tracked(self, job_type: str) -> Any:
        return self.job.tracked(job_type, self.stage_folder)

    def run(self) -> Result:
        while True:
            say(self.stage.title)
            with self.tracked(self.stage.name) as tracker:
                trainer, checkpoints = self.fit(tracker)
                self.model.to(trainer.strategy.root_device)
                folder = self.stage_folder if self.stage.entry else self.folder
                tables = Method.of(type(self.model)).finish_stage(self.model, self.data, folder.path)
                for name, rows in tables.items():
                    tracker.table(name, rows)
                trainer.strategy.barrier()
                if self.place == len(self.stages) - 1:
                    return self._deliver(trainer, checkpoints, tracker)
                if self.stage.entry:
                    self._report(trainer, *self._test(trainer, checkpoints), self.stage_folder, tracker)
            self._enter_next_stage()

    def fit(self, tracker: Tracker) -> tuple[Trainer, Checkpoints]:
        if is_main_process() and isinstance(self.data, ImageDataModuleBase):
            rows = ((path, spreadsheet_text(label), split) for path, label, split in self.data.split_table())
            write_csv(self.folder.split, [("path", "label", "split"), *rows])
        checkpoints = Checkpoints(self.stage_folder, *self.model.monitor)
        loggers = [MetricsFile(self.stage_folder.metrics), *tracker.loggers()]
        trainer = self.make.trainer(self.stage.config, [StopBetweenSteps(), checkpoints], loggers)
        trainer.fit(self.model, datamodule=self.data, ckpt_path=self.checkpoint, weights_only=True)
        self.folder = trainer.strategy.broadcast(self.folder)
        if not trainer.strategy.broadcast(self.stage_folder.last.exists() or self.checkpoint is not None):
            raise InputError("Nothing was trained. Raise max_epochs, max_steps or limit_train_batches above 0.")
        return trainer, checkpoints

    def _read_data(self) -> None:
        if is_main_process() and isinstance(self.data, BatchedDataModule):
            self.data.trainer = None
            self.data.prepare_for(*data_request(self.model, "fit"))
        elif is_main_process():
            self.data.prepare_data()

    def _enter_next_stage(self) -> None:
        earlier, earlier_data = self.model, self.data
        self.place, self.checkpoint = self.place + 1, None
        torch.manual_seed(seed_from(earlier.run_seed, self.stage.name))
        self.model, self.data = self.make.model(self.stage.config), self.make.data(self.stage.config)
        is_other_data = self.data is not earlier_data and isinstance(self.data, BatchedDataModule)
        if is_other_data and not self.model.trained and isinstance(split := earlier.spec.split, SplitRecord):
            self.data.prepare_for(replace(earlier.spec, split=split.for_fresh_weights()), "finetune")  # type: ignore[attr-defined]
        self._read_data()

    def _test(self, trainer: Trainer, checkpoints: Checkpoints) -> tuple[Evaluation, Results]:
        """Load this stage's best weights, and test them."""
        folder = self.stage_folder
        if best := (folder.best if trainer.strategy.broadcast(folder.best.exists()) else self.checkpoint):
            _load_weights(self.model, best)
        evaluation = evaluate(trainer, self.model, self.data)
        return evaluation, evaluation.results | checkpoints.best_metrics | costs_of(self.model)

    def _deliver(self, trainer: Trainer, checkpoints: Checkpoints, tracker: Tracker) -> Result:
        """Test and report the job's final model: the last stage's, unless an earlier one competes with it and wins."""
        evaluation, results = self._test(trainer, checkpoints)
        if not self.stage.entry:
            return self._report(trainer, evaluation, results, self.folder, tracker)
        stages = {stage.entry: stage for stage in self.stages if stage.entry}
        entries = {name: read_json(self._folder_of(stages[name]).results) for name in list(stages)[:-1]}
        entries[self.stage.entry] = results
        winner = trainer.strategy.broadcast(self.job.method.winner(self.job.config, entries, self.model.monitor))
        best = self._folder_of(stages[winner]).best
        if winner != self.stage.entry:
            split, self.model = self.model.spec.split, self.make.model(stages[winner].config, best)
            self.model.spec = replace(self.model.spec, split=split)
            Method.of(type(self.model)).finish_stage(self.model, self.data, self.folder.path)
            evaluation = evaluate(trainer, self.model, self.data)
            entries[winner] |= evaluation.results
        if is_main_process():
            with replacing(self.folder.best) as partial:
                shutil.copyfile(best, partial)
        compared = {name: value for entry, own in entries.items() for name, value in as_entry(entry, own).items()}
        return self._report(
            trainer, evaluation, entries[winner] | compared | {"delivered": winner}, self.folder, tracker
        )

    def _report(
        self, trainer: Trainer, evaluation: Evaluation, results: Results, folder: RunFolder, tracker: Tracker
    ) -> Result:
        results = results | Method.of(type(self.model)).results(folder.path)
        results["seconds"] = round(time.monotonic() - self.started, 1)
        if is_main_process():
            evaluation.write_predictions(folder.predictions)
            figures = write_page(folder.report, self.model, self.data, evaluation, results, folder.path)
            tracker.summary(results)
            tracker.table("results", [results])
            tracker.figures(figures)
            tracker.files(filter(Path.exists, (folder.path / "architecture.json", folder.best)))
            write_json(folder.results, results)  # last, because it marks the run as finished
        trainer.strategy.barrier()
        return Result(results, folder.path, self.model.eval())


def _load_weights(model: AutonetModule, path: Path) -> None:
    """Load a checkpoint's weights, but keep the model's split, which may have gained images since they were saved."""
    checkpoint, split = read_checkpoint(path), model.spec.split
    checked_header(type(model), checkpoint)
    model.load_state_dict(checkpoint["state_dict"])
    model.spec = replace(model.spec, split=split)


def summarize(result: Result) -> list[str]:
    results = result.results
    minutes, seconds = divmod(round(results["seconds"]), 60)
    return [
        *describe_scores(results),
        *describe_costs(results),
        *Method.of(type(result.model)).summary(results),
        f"time: {minutes} min {seconds} s",
        f"files: {result.folder} (start with report.html)",
    ]
