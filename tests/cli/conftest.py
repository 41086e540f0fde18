import shutil
from pathlib import Path

import pytest

from tests.helpers import BRIEF, BRIEF_ENAS, SMALL_ENAS, cli, write_classes

ON_PHOTOS = f"--config randwire/folder --data.root photos --model.channels 4 --model.nodes 5 {BRIEF}"


def snapshot(folder="."):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.fixture(scope="session")
def stored_runs(tmp_path_factory):
    """A project with a RandWire run and an ENAS run. It is renamed, so that only a copy's own data can be found."""
    project = tmp_path_factory.mktemp("stored") / "project"
    write_classes(project / "photos", each=20)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(project)
        cli(f"run {ON_PHOTOS}").rename("runs/randwire")
        cli(f"run {SMALL_ENAS} {BRIEF_ENAS}").rename("runs/enas")
    return project.rename(project.with_name("kept"))


@pytest.fixture
def run(stored_runs):
    """The folder of a finished RandWire run on ./photos. An ENAS run on the digits is beside it."""
    shutil.copytree(stored_runs, ".", dirs_exist_ok=True)
    return Path("runs/randwire")
