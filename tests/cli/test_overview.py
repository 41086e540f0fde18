import subprocess
import sys

import pytest

import lightning_autonet as autonet
from lightning_autonet.cli import app, overview


@pytest.mark.parametrize(("arguments", "expected"), [([], "classify"), (["--help"], "export"), (["presets"], "enas/")])
def test_help_and_presets_answer_without_torch(arguments, expected):
    command = [sys.executable, "-X", "importtime", "-m", "lightning_autonet", *arguments]
    answer = subprocess.run(command, capture_output=True, text=True, check=True)
    assert expected in answer.stdout
    assert "lightning_autonet.cli" in answer.stderr
    assert "torch" not in answer.stderr


def test_the_help_lists_every_command():
    assert set(overview.SUMMARIES) == set(app.JOB_COMMANDS | app.PLAIN_COMMANDS)


def test_the_package_lists_its_public_names_and_has_no_others():
    names = {}
    exec("from lightning_autonet import *", names)
    assert "RandWire" in set(names) - {"__builtins__"} == set(dir(autonet))
    assert not hasattr(autonet, "Randwire")
