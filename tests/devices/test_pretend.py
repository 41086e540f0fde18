import subprocess
import sys

from tests.helpers import ROOT


def test_everything_runs_on_the_pretend_accelerator():
    subprocess.run([sys.executable, "-m", "pytest", "-q", "tests/devices/on_pretend.py"], cwd=ROOT, check=True)
