"""What the manual says about the code and the presets is so."""

import functools
import importlib
import re

import pytest
import yaml

from lightning_autonet.core.presets import preset_files
from lightning_autonet.deploy.models import DEFAULT_BACKBONE
from tests.helpers import ROOT

PAPERS = {"enas": "1802.03268", "randwire": "1904.01569", "matching": "1606.04080"}


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8")


def rows_under(name, heading):
    section = page(name).split(f"## {heading}\n")[1].split("\n#")[0]
    return [line.strip("| ").split(" | ") for line in section.splitlines() if line.startswith("| ")][1:]


@pytest.mark.parametrize("method", PAPERS)
def test_a_methods_page_links_its_paper_and_maps_it_to_code_that_exists(method):
    assert f"(https://arxiv.org/abs/{PAPERS[method]})" in page(method)
    rows = rows_under(method, "The paper in the code")
    assert rows
    for *_, code in rows:
        file, *names = re.findall(r"`(.+?)`", code)
        module = importlib.import_module(f"lightning_autonet.{file.removesuffix('.py').replace('/', '.')}")
        symbols = [functools.reduce(getattr, name.split("."), module) for name in names]
        assert {getattr(symbol, "fget", symbol).__module__ for symbol in symbols} == {module.__name__}


def test_the_table_of_downloads_has_each_preset_beside_what_it_fetches():
    rows = rows_under("data", "Downloads")
    listed = {name: what for who, what, _ in rows for name in re.findall(r"`(\w+/[\w-]+)`", who)}
    fetched = {}
    for name, file in preset_files().items():
        settings = file.read_text(encoding="utf-8")
        if found := re.search(r"dataset: (cifar10|omniglot|ptb)\b|backbone: (?:timm/)?(\w+\.\w+)", settings):
            fetched[name] = found[1] or found[2]
    assert listed.keys() == fetched.keys()
    assert [name for name in listed if f"`{fetched[name]}`" not in listed[name]] == []
    assert any(f"`{DEFAULT_BACKBONE.removeprefix('timm/')}`" in what for _, what, _ in rows)


def test_the_citation_is_of_the_latest_release():
    citation = yaml.safe_load((ROOT / "CITATION.cff").read_text(encoding="utf-8"))
    assert citation["version"] == re.search(r"^## (\d.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.MULTILINE)[1]
