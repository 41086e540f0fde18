"""Every code block of the README and the docs runs, in its page's order and at a small budget.

So do those of the released docs, which users have copied. The tutorial makes its own data, in test_tutorial.py.
"""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import lightning
import pytest
from PIL import Image

import lightning_autonet as autonet
import lightning_autonet.cli.app  # which reads lightning.Trainer, and so comes before any test replaces that
from tests.helpers import BRIEF, BRIEF_ENAS, COMMAND, ROOT, cli, trainer, write_classes, write_text

pytestmark = pytest.mark.usefixtures("quick_reports")

PAGES = [*(ROOT / f"{name}.md" for name in ("README", "CONTRIBUTING", "CHANGELOG")), *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
INSTALLING = ("make ", "pip ", "python3 -m venv ")


def blocks(page):
    text = page.read_text(encoding="utf-8") if isinstance(page, Path) else page
    return re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def released_pages():
    """Each page's blocks. Those that today's docs still have run there, so a page of only such blocks is slow."""
    today = [block for page in PAGES for block in blocks(page)]
    for page in (ROOT / "tests/stored/released_docs.txt").read_text(encoding="utf-8").split("\n==== ")[1:]:
        is_kept = all(block in today for block in blocks(page))
        yield pytest.param(blocks(page), id=page.split()[0], marks=[pytest.mark.slow] * is_kept)


def at_a_small_budget(arguments):
    line = " ".join(arguments)
    if arguments[0] not in ("run", "compare") or "--config" not in line:
        return []
    small = BRIEF_ENAS if "--config enas/" in line else BRIEF
    small += " --study.seeds 1" * (arguments[0] == "compare")
    small += " --data.val_episodes 5 --data.test_episodes 5 --data.train_episodes 8" * ("matching/" in line)
    return small.split()


def briefly(job):
    """``autonet.run`` or ``autonet.compare`` at the same budget."""

    def brief_job(config, overrides=None):
        words = at_a_small_budget([job.__name__, "--config", str(config)])
        return job(config, (overrides or {}) | {n[2:]: value for n, value in zip(words[::2], words[1::2], strict=True)})

    return brief_job


def run_command(line, request):
    program, *arguments = shlex.split(
        os.path.expandvars(line).replace("python -m lightning_autonet", "lightning-autonet")
    )
    assert program == "lightning-autonet"
    arguments += at_a_small_budget(arguments)
    if "timm/" in line or "enas/photos" in line or ("--support" in line and "--ckpt_path" not in line):
        request.getfixturevalue("pretrained")
    if "--trainer.devices 2" in line:
        subprocess.run([*COMMAND, *arguments], check=True, timeout=300)
    elif re.search(r"help|print_config", line):
        with pytest.raises(SystemExit, match="0"):
            cli("", *arguments)
    elif (folder := cli("", *arguments)) and arguments[0] in ("run", "fit", "compare"):
        os.environ["RUN"] = str(folder)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p) and p != TUTORIAL], ids=lambda page: page.name)
def test_every_code_block_runs(page, monkeypatch, request):
    run_blocks(blocks(page), monkeypatch, request)


@pytest.mark.parametrize("released", list(released_pages()))
def test_the_released_docs_programs_still_run(released, monkeypatch, request):
    run_blocks(released, monkeypatch, request)


def run_blocks(code_blocks, monkeypatch, request):
    write_classes("photos", "abcdefgh")
    write_classes("examples", each=2), write_classes("new_photos", each=1), write_text()
    write_classes("more_photos", "abcdefgh", each=2, size=(9, 9))
    Image.open("photos/a/00.png").save("new_photos/photo.jpg")
    monkeypatch.syspath_prepend(".")
    brief = {"max_epochs": 1, "limit_train_batches": 2, "limit_val_batches": 1}
    monkeypatch.setattr(lightning, "Trainer", lambda **settings: trainer(**settings | brief))
    for job in (autonet.run, autonet.compare):
        monkeypatch.setattr(autonet, job.__name__, briefly(job))
    skipped = None
    for language, code in code_blocks:
        if named := re.match(r"# (\S+\.(py|yaml))\n", code):
            Path(named[1]).write_text(code)
        elif language == "python":
            exec(code, {"__name__": "__main__"})
        elif code.startswith("#!/bin/bash\n#SBATCH"):  # which needs SLURM, and GPUs
            job = shlex.split(code.splitlines()[-1].removeprefix("srun lightning-autonet"))
            with pytest.raises(SystemExit, match="0"):
                cli("", *job, "--print_config")
        else:
            assert language == "sh"
            try:
                for line in code.splitlines():
                    if not line.startswith(INSTALLING):  # the next test has those
                        run_command(line, request)
            except pytest.skip.Exception as reason:
                skipped = reason
    if skipped:
        raise skipped


@pytest.mark.slow
def test_the_installing_commands_work_in_a_fresh_clone():
    subprocess.run(["git", "clone", ROOT, "clone"], check=True)
    lines = [line for page in PAGES for _, code in blocks(page) for line in code.splitlines()]
    script = "\n".join([*(line for line in lines if line.startswith(INSTALLING)), "lightning-autonet presets"])
    small = {"PYTEST_ADDOPTS": "tests/core", "CONFIG": f"enas/digits {BRIEF_ENAS}", "PYTHONPATH": ""}
    subprocess.run(["bash", "-ec", script], cwd="clone", env=os.environ | small, check=True)
    assert list(Path("clone/runs").glob("*/results.json"))


@pytest.mark.usefixtures("downloads")
def test_a_wheel_built_from_a_git_url_runs_outside_the_checkout():
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", "site", f"git+{ROOT.as_uri()}"]
    subprocess.run(pip, check=True)
    script = "import sys, lightning_autonet.cli as cli; assert 'site/lightning_autonet' in cli.__file__; cli.main()"
    arguments = f"run --config enas/digits {BRIEF_ENAS}".split()
    subprocess.run([sys.executable, "-c", script, *arguments], env=os.environ | {"PYTHONPATH": "site"}, check=True)
    assert list(Path("runs").glob("*/report.html"))
    assert Path("site/lightning_autonet/py.typed").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = "".join(page.read_text(encoding="utf-8").split("```")[::2])
    for target, anchor in re.findall(r"\]\((?!https://)([^)#]+)#?([^)]*)\)", prose):
        assert (page.parent / target).exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", (page.parent / target).read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
