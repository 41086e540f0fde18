"""The tutorial and its notebook run from an empty folder, and their last program needs neither torch nor us."""

import ast
import csv
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import lightning_autonet as autonet
from tests.helpers import BRIEF_ENAS, cli, results_of
from tests.test_docs import INSTALLING, TUTORIAL, blocks, briefly

pytestmark = pytest.mark.usefixtures("quick_reports")

# The tutorial's network would be downloaded. This one is a third of its size, and starts from random weights.
OFFLINE = {"model.space.backbone": "mobilenetv3_small_050", "model.space.pretrained": False, "model.space.max_size": 32}
CELLS = json.loads(TUTORIAL.with_suffix(".ipynb").read_bytes())["cells"]
CODE_CELLS = ["".join(cell["source"]) for cell in CELLS if cell["cell_type"] == "code"]


def assert_serves(program, predictions):
    without_torch = "import sys; sys.modules.update(torch=None, lightning_autonet=None)\n"
    printed = subprocess.check_output([sys.executable, "-c", without_torch + program], text=True)
    served = [line.split() for line in printed.splitlines()]
    expected = sorted(map(tuple, predictions))
    assert len(served) == 20
    assert [row[:2] for row in served] == [[path, label] for path, label, _ in expected]
    assert [float(row[2]) for row in served] == pytest.approx([float(row[2]) for row in expected], abs=1e-4)


def test_the_tutorial_leads_from_photos_to_a_model_that_runs_alone():
    *steps, (_, serving) = blocks(TUTORIAL)
    for language, code in steps:
        if language == "python":
            exec(code, {})
        elif not code.startswith(INSTALLING):
            program, *arguments = shlex.split(os.path.expandvars(code))
            assert program == "lightning-autonet"
            if arguments[0] == "run":
                arguments += [*BRIEF_ENAS.split(), *(f"--{name}={value}" for name, value in OFFLINE.items())]
            os.environ["RUN"] = str(run := cli("", *arguments))

    assert results_of(run)["delivered"] in ("baseline", "searched")
    report = (run / "report.html").read_text(encoding="utf-8")
    for part in ("Searched:", "Baseline", "Confusion matrix", "most confident mistakes", "Calibration", "Architecture"):
        assert part in report
    assert_serves(serving, list(csv.reader(Path("labels.csv").read_text().splitlines()))[1:])


def test_the_notebook_does_the_same_and_shows_its_report_and_network(monkeypatch):
    run = briefly(autonet.run)
    monkeypatch.setattr(autonet, "run", lambda config, overrides: run(config, overrides | OFFLINE))
    monkeypatch.setattr("lightning_autonet.core.latency.find_spec", bool)  # the notebook prints latency_ms
    names, shown = {}, []
    for code in CODE_CELLS[:-1]:  # as in Jupyter, a cell shows its last expression
        cell = ast.parse(code)
        last = cell.body.pop() if isinstance(cell.body[-1], ast.Expr) else None
        exec(ast.unparse(cell), names)
        shown += [eval(ast.unparse(last), names)] if last else []

    result, architecture, _ = shown
    assert "Confusion matrix" in result._repr_html_()
    assert "<svg" in architecture._repr_svg_()
    assert_serves(CODE_CELLS[-1], autonet.classify(result.model, "new_photos"))


def test_the_notebook_has_no_outputs_and_the_tutorials_programs():
    assert [cell for cell in CELLS if cell.get("outputs") or cell.get("execution_count")] == []
    programs = [code.strip() for language, code in blocks(TUTORIAL) if language == "python"]
    assert programs == [CODE_CELLS[0], CODE_CELLS[-1]]
