"""Commands that work on a saved model or architecture."""

from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import TypeVar

from lightning import LightningDataModule
from tqdm import tqdm

from lightning_autonet.cli.job import Job, load_module
from lightning_autonet.cli.recording import write_csv
from lightning_autonet.cli.run import save_ranking
from lightning_autonet.core.errors import InputError, require_at_least
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.enas.architecture import Architecture
from lightning_autonet.enas.search import ENASSearch
from lightning_autonet.randwire.damage import mean_by_degree, measure_damage
from lightning_autonet.randwire.module import RandWire
from lightning_autonet.report.diagrams import draw_architecture, draw_module
from lightning_autonet.report.figures import save_figure
from lightning_autonet.report.plots import DEGREE_MEANS, plot_damage

Module = TypeVar("Module", bound=AutonetModule)


def draw(architecture: str | None = None, ckpt_path: str | None = None, output: str = "architecture.svg") -> list[Path]:
    """Draw an ENAS architecture, or the wiring of a RandWire.

    Args:
        architecture: An architecture file, or "enas-micro", "enas-macro" or "enas-ptb".
        ckpt_path: A checkpoint to draw instead.
        output: The picture to write; its ending chooses SVG, PNG or PDF.
    """
    if (architecture is None) == (ckpt_path is None):
        raise InputError("Give either --architecture or --ckpt_path.")
    figure = (
        draw_module(load_module(ckpt_path)) if ckpt_path else draw_architecture(Architecture.load(architecture or ""))
    )
    if figure is None:
        raise InputError(f"{ckpt_path} has no wiring to draw. Give a checkpoint of ENAS or RandWire.")
    save_figure(figure, Path(output))
    print(f"Wrote {output}")
    return [Path(output)]


def derive(
    job: Job, ckpt_path: str, output: str = "derived.json", candidates: int | None = None, finalists: int | None = None
) -> list[Path]:
    """Derive an architecture from the checkpoint of an ENAS search.

    Args:
        job: The configuration, for its data.
        ckpt_path: The search's checkpoint, such as search/checkpoints/last.ckpt in a run folder.
        output: The architecture file to write. The ranking goes beside it.
        candidates: Architectures to sample and score on one batch, if not as many as in the search's settings.
        finalists: How many of those to score again on all validation data.
    """
    require_at_least(1, candidates=candidates, finalists=finalists)
    search, data = _ready(job, ckpt_path, ENASSearch)
    search.candidates, search.finalists = candidates or search.candidates, finalists or search.finalists
    architecture = search.derive(data.val_dataloader(), seed=job.config.seed_everything)
    ranking = Path(output).with_suffix(".ranking.json")
    architecture.save(output)
    save_ranking(search, ranking)
    print(f"{search.monitor[0]}: {search.ranking[0].final_score:.4g} with shared weights\nWrote {output} and {ranking}")
    return [Path(output), ranking]


def damage(job: Job, ckpt_path: str, output: str = "damage.csv", max_batches: int | None = None) -> list[Path]:
    """Remove each node and edge of a trained RandWire in turn, and measure the validation accuracy lost.

    Args:
        job: The configuration, for its data.
        ckpt_path: The trained network.
        output: The table to write. The plot goes beside it, as SVG.
        max_batches: Use no more validation batches than this.
    """
    require_at_least(1, max_batches=max_batches)
    model, data = _ready(job, ckpt_path, RandWire)
    if not (validation := data.val_dataloader()):
        raise InputError("The damage study needs validation data. Set the data's val_fraction above 0.")
    batches = tqdm(
        islice(validation, max_batches), "Removing", min(len(validation), max_batches or len(validation)), disable=None
    )
    intact, removals = measure_damage(model.network, batches)
    plot = Path(output).with_suffix(".svg")
    write_csv(Path(output), [asdict(removal) for removal in removals])
    save_figure(plot_damage(removals), plot)
    print(f"intact accuracy: {intact:.2%}")
    for kind, means in mean_by_degree(removals).items():
        print(f"{DEGREE_MEANS[kind]:<28}mean accuracy lost")
        print("\n".join(f"{degree:<28}{lost:.2%}" for degree, lost in means.items()))
    print(f"Wrote {output} and {plot}")
    return [Path(output), plot]


def _ready(job: Job, ckpt_path: str, wanted: type[Module]) -> tuple[Module, LightningDataModule]:
    """The checkpoint's module on the configured device, and data that suits it."""
    model, data = job.model(Path(ckpt_path)), job.data()
    if not isinstance(model, wanted):
        raise InputError(f"{ckpt_path} is of {model.kind}, but this command needs a checkpoint of {wanted.kind}.")
    data.prepare_data()
    data.setup("validate")
    model.check_suits(getattr(data, "spec", None))
    return model.to(job.trainer(model).strategy.root_device), data
