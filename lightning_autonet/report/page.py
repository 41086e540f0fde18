"""report.html: one page that needs no other file and no network."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from lightning_autonet.core.files import write_text
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.report.diagrams import draw_module
from lightning_autonet.report.figures import data_uri
from lightning_autonet.report.plots import plot_candidates, plot_controller, plot_training

CLASSES_SHOWN = 50


def write_report(
    path: Path,
    model: AutonetModule,
    results: dict[str, Any],
    metrics: list[dict[str, Any]],
    search: dict[str, Any] | None,
) -> None:
    figures = {"Architecture": draw_module(model)}
    if search is not None:
        figures["Controller"] = plot_controller(search["history"]) if search["history"] else None
        figures["Candidates"] = plot_candidates(search["candidates"], search["metric"])
    if logged := [name for name in ("train/loss", model.monitor[0]) if any(name in row for row in metrics)]:
        figures["Training"] = plot_training(metrics, logged)
    template = Environment(loader=PackageLoader("lightning_autonet.report", "."), autoescape=True).get_template(
        "page.html"
    )
    page = template.render(
        title=model.kind,
        results={name: f"{value:,}" if isinstance(value, int) else f"{value:.4g}" for name, value in results.items()},
        searched=search is not None,
        classes=() if model.spec.text else model.spec.names[:CLASSES_SHOWN],
        class_count=model.spec.num_classes,
        figures={title: data_uri(figure) for title, figure in figures.items() if figure is not None},
    )
    write_text(path, page)
