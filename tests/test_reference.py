"""Every public name is in the API reference, and has an example that runs and prints what it shows."""

import doctest
import inspect
import re
import shutil
from functools import partial

import pytest
import torch

import lightning_autonet as autonet
from tests.helpers import ROOT, trainer, write_classes, write_text

REFERENCE = ROOT / "docs/api.md"


class ShownOutput(doctest.OutputChecker):
    """Progress may be printed before the output that an example shows, or where it shows none."""

    def check_output(self, want, got, optionflags):
        return not want or super().check_output(want, got, optionflags) or got.endswith(f"\n{want}")


@pytest.fixture(scope="module")
def example_files(tmp_path_factory):
    """The files that the reference says its examples assume."""
    folder = tmp_path_factory.mktemp("examples")
    write_classes(folder / "photos")
    write_classes(folder / "examples", ("fox", "owl"), each=7)
    (folder / "new_photos").mkdir()
    for file in list(folder.glob("examples/*/0[56].png")):
        file.rename(folder / "new_photos" / f"{file.parent.name}{file.name}")
    write_text(folder / "book.txt")
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        training = trainer()
        training.fit(autonet.RandWire(channels=8, nodes=5), autonet.ImageDataModule(root=folder / "photos"))
    training.save_checkpoint(folder / "model.ckpt")
    return folder


@pytest.mark.usefixtures("quick_reports")
@pytest.mark.parametrize("name", autonet.__all__)
def test_each_public_name_has_an_example_that_runs(name, example_files, monkeypatch):
    shutil.copytree(example_files, ".", dirs_exist_ok=True)
    monkeypatch.setattr(autonet.Method, "registered", dict(autonet.Method.registered))
    names = {"__name__": "__main__"}
    exec(re.search(r"```python\n(.*?)```", REFERENCE.read_text(encoding="utf-8"), re.DOTALL)[1], names)
    names["Trainer"] = partial(trainer, limit_train_batches=2, limit_val_batches=1)
    example = doctest.DocTestParser().get_doctest(getattr(autonet, name).__doc__, names, name, None, 0)
    assert any(re.search(rf"\b{name}\b", line.source, re.IGNORECASE) for line in example.examples)

    report = []
    runner = doctest.DocTestRunner(ShownOutput(), verbose=False, optionflags=doctest.ELLIPSIS)
    assert not runner.run(example, out=report.append).failed, "".join(report)


def test_the_reference_lists_each_public_name_once_with_its_file():
    entries = re.findall(r"^- \[`(\w+)`\]\((.+)\)$", REFERENCE.read_text(encoding="utf-8"), re.MULTILINE)
    assert sorted(name for name, _ in entries) == sorted(autonet.__all__)
    for name, link in entries:
        assert (REFERENCE.parent / link).samefile(inspect.getfile(getattr(autonet, name)))
