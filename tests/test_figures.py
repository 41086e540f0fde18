"""The tables of results say what the benchmarks recorded."""

import json
import re

import pytest

from lightning_autonet.cli.presets import preset_files
from tests.helpers import ROOT

RECORDED = {
    row["name"]: row for file in ROOT.glob("benchmarks/results/*.json") for row in json.loads(file.read_text())["rows"]
}
SCALES = (1, 100, 1e-6)  # as it is, as a percentage, and in millions


def table_rows(page, after):
    """The rows below each table's head, from one heading on."""
    text = (ROOT / page).read_text(encoding="utf-8").split(f"\n## {after}\n")[1].split("\n## Limits")[0]
    return [row for body in re.findall(r"^\|-.*\n((?:\|.*\n)+)", text, re.MULTILINE) for row in body.splitlines()]


def numbers_in(value):
    if isinstance(value, dict | list):
        return [n for part in (value.values() if isinstance(value, dict) else value) for n in numbers_in(part)]
    return [value] if isinstance(value, int | float) else []


def names_in(row):
    return set(re.findall(r"`(.+?)`", row))


@pytest.mark.parametrize("row", table_rows("README.md", "Results") + table_rows("docs/results.md", "ENAS"))
def test_every_figure_was_recorded(row):
    sources = [RECORDED[name] for name in names_in(row) & RECORDED.keys()] or list(RECORDED.values())
    recorded = [number * scale for number in numbers_in(sources) for scale in SCALES]
    cells = re.sub(r"`.+?`|(NNI|easyfsl|learn2learn) [\d.]+", "", row).split("|", 2)[2]
    figures = re.findall(r"\d+(?:\.\d+)?", cells.replace(",", ""))
    assert figures
    for figure in figures:
        decimals = len(figure.partition(".")[2])
        assert figure in {f"{number:.{decimals}f}" for number in recorded}


@pytest.mark.parametrize("row", table_rows("README.md", "Results"))
def test_each_headline_names_its_preset_and_its_record(row):
    assert names_in(row) & preset_files().keys()
    assert names_in(row) & RECORDED.keys()
