"""report.html: one page that needs no other file and no network."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader
from lightning import LightningDataModule

from lightning_autonet.core.files import write_text
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.data.episodic import EpisodicDataModule
from lightning_autonet.matching.module import MatchingNetwork
from lightning_autonet.report.diagrams import draw_module
from lightning_autonet.report.episode import plot_episode
from lightning_autonet.report.figures import data_uri
from lightning_autonet.report.plots import plot_candidates, plot_controller, plot_training

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CLASSES_SHOWN = 50


def figures_of_run(
    model: AutonetModule, data: LightningDataModule, metrics: list[dict[str, Any]], search: dict[str, Any] | None
) -> dict[str, "Figure"]:
    figures = {"Architecture": draw_module(model)}
    if search is not None:
        figures["Controller"] = plot_controller(search["history"]) if search["history"] else None
        figures["Candidates"] = plot_candidates(search["candidates"], search["metric"])
    has_test_episodes = isinstance(data, EpisodicDataModule) and "test" in data.splits
    if isinstance(model, MatchingNetwork) and has_test_episodes and not model.spec.text:
        figures["A test episode"] = plot_episode(model, data.samplers("test")[0].draw([0]))  # type: ignore[attr-defined]
    if logged := [name for name in ("train/loss", model.monitor[0]) if any(name in row for row in metrics)]:
        figures["Training"] = plot_training(metrics, logged)
    return {title: figure for title, figure in figures.items() if figure is not None}


def write_report(path: Path, model: AutonetModule, results: dict[str, Any], figures: dict[str, "Figure"]) -> None:
    templates = Environment(loader=PackageLoader("lightning_autonet.report", "."), autoescape=True)
    page = templates.get_template("page.html").render(
        title=model.kind,
        results={name: f"{value:,}" if isinstance(value, int) else f"{value:.4g}" for name, value in results.items()},
        searched="Candidates" in figures,
        classes=() if model.spec.text else model.spec.names[:CLASSES_SHOWN],
        class_count=model.spec.num_classes,
        figures={title: data_uri(figure) for title, figure in figures.items()},
    )
    write_text(path, page)
