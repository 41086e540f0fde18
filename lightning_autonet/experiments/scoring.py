"""Validating, testing or predicting with a stored model, and readying one for other commands."""

from pathlib import Path
from typing import Literal

from lightning import LightningDataModule

from lightning_autonet.core.console import is_main_process, say
from lightning_autonet.core.files import write_json
from lightning_autonet.core.method import Config
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.experiments import resuming
from lightning_autonet.experiments.factory import ObjectFactory
from lightning_autonet.experiments.folder import RunFolder
from lightning_autonet.experiments.job import Job
from lightning_autonet.experiments.loading import best_of, load
from lightning_autonet.experiments.recording import describe_device
from lightning_autonet.experiments.stopping import stoppable
from lightning_autonet.report.evaluation import evaluate
from lightning_autonet.report.page import write_page
from lightning_autonet.report.summary import describe_scores

MAX_RECALLS_LISTED = 30


def model_and_data(job: Job, make: ObjectFactory) -> tuple[AutonetModule, LightningDataModule, Config]:
    """The checkpoint's model, the job's data, and the configuration of the stage that the model is from."""
    job.seed()
    checkpoint, config = job.ckpt_path and best_of(job.ckpt_path), job.config
    if checkpoint and not config["model"]:
        model = load(checkpoint)
    else:
        stages = job.method.stages(job.prepared(), Path())
        config = stages[resuming.stage_of(checkpoint, stages) if checkpoint else 0].config
        model = make.model(config, checkpoint or None)
    data = make.data(config)
    resuming.recover_split(model, checkpoint or None, config, make)
    return model, data, config


@stoppable()
def score_job(job: Job, stage: Literal["validate", "test", "predict"], verbose: bool = True) -> None:
    """Validate, test or predict. The last two write to a new folder, so that the run's own files stay as they are."""
    make = ObjectFactory()
    model, data, config = model_and_data(job, make)
    with job.tracked(stage) as tracker:
        trainer = make.trainer(config, loggers=tracker.loggers())
        say(describe_device(trainer))
        evaluation = evaluate(trainer, model, data, stage)
        results = evaluation.results
        if verbose and stage != "predict":
            recalls = [name for name in results if "/recall/" in name]
            names = [name for name in results if len(recalls) <= MAX_RECALLS_LISTED or name not in recalls]
            width = max(map(len, names), default=0)
            say(*(f"  {name:<{width}}  {results[name]}" for name in names))
            say(*describe_scores(results) if stage == "test" else () if results else ["There was no validation data."])
        if stage == "validate" or not is_main_process() or (stage == "test" and not results):
            return
        folder = RunFolder.create(config["trainer"]["default_root_dir"], stage)
        evaluation.write_predictions(folder.predictions)
        if stage == "test":
            write_page(folder.report, model, data, evaluation, results, None)
            write_json(folder.results, results)
        written = sorted(folder.path.iterdir())
        tracker.files(written)
        say(f"files: {folder.path} ({', '.join(path.name for path in written)})")
