"""No command replaces a file that is not its own, and each failure gets one message."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from lightning import Callback

import lightning_autonet as autonet
from lightning_autonet.experiments.job import Job
from tests.cli.conftest import ON_PHOTOS, snapshot
from tests.helpers import BRIEF, COMMAND, ROOT, SMALL_RANDWIRE, cli, results_of, write_classes

pytestmark = pytest.mark.usefixtures("quick_reports")

BEST, SEARCH = "runs/randwire/checkpoints/best.ckpt", "runs/enas/search/checkpoints/last.ckpt"
DRAW, DERIVE = f"draw --ckpt_path {BEST}", f"derive --ckpt_path {SEARCH}"
DAMAGE = f"damage --ckpt_path {BEST} --max_batches 1"
WRITERS = [(DRAW, ".svg", "<svg"), (DERIVE, ".json", '"choices"'), (DAMAGE, ".csv", "accuracy")]


@pytest.fixture
def refusal(capsys):
    """Runs a command that has to fail, and returns its one message."""

    def refuse(line, *more):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            cli(line, *more)
        message = capsys.readouterr().err if stop.value.code == 2 else stop.value.code
        assert message.startswith("error: ")
        assert len(message) < 1000
        return message

    return refuse


@pytest.mark.parametrize("theirs", ["lr: 0.1\n", "size: !!python/tuple [1, 2]\n", "configs/randwire/folder.yaml"])
def test_a_users_own_checkpoints_folder_is_only_read(run, theirs):
    shutil.copytree(run / "checkpoints", "mine/checkpoints")
    Path("mine/config.yaml").write_text((ROOT / theirs).read_text() if theirs.endswith(".yaml") else theirs)
    for name in ("results.json", "report.html", "metrics.csv"):
        Path("mine", name).write_text("step,my own")
    before = snapshot("mine")
    folder = cli(f"run {ON_PHOTOS} --trainer.max_epochs 2 --ckpt_path mine/checkpoints/last.ckpt")
    assert snapshot("mine") == before
    assert folder.name.startswith("randwire-")
    assert results_of(folder)["test/count"] == results_of(run)["test/count"]


@pytest.mark.parametrize(
    ("command", "output"),
    [
        (DRAW, "link-to-best.svg"),
        ("draw --ckpt_path runs/randwire", "link-to-best.svg"),
        ("draw --architecture runs/enas/architecture.json", "runs/enas/architecture.json"),
        (DERIVE, SEARCH),
        (DERIVE, "runs/enas/config.yaml"),
        (f"{DERIVE} --config mine.yaml", "mine.yaml"),
        (DAMAGE, BEST),
        (DAMAGE, "link-to-best.csv"),  # whose plot would go through the link
        (DAMAGE, "photos/cat/00.png"),
        ("damage --ckpt_path runs/randwire", BEST),
    ],
)
def test_an_output_that_is_an_input_is_refused(run, refusal, command, output):
    Path("link-to-best.svg").symlink_to(BEST)
    shutil.copy("runs/enas/config.yaml", "mine.yaml")
    before = snapshot()
    assert "would replace the input" in refusal(f"{command} --output {output}")
    assert snapshot() == before


@pytest.mark.parametrize(("command", "ending", "content"), WRITERS)
def test_a_folder_is_refused_as_output_and_links_and_pipes_are_written_through(run, refusal, command, ending, content):
    folder, link, target, pipe = (Path(name + ending) for name in ("folder", "link", "target", "pipe"))
    folder.mkdir()
    assert "is a folder" in refusal(f"{command} --output {folder}")

    link.symlink_to(target)
    cli(f"{command} --output {link}")
    assert link.is_symlink()
    assert content in target.read_text()

    os.mkfifo(pipe)
    with Path("received").open("wb") as received, subprocess.Popen(["cat", pipe], stdout=received) as reader:
        try:
            cli(f"{command} --output {pipe}")
            reader.wait(timeout=20)
        finally:
            reader.kill()
    assert pipe.is_fifo()
    assert content in Path("received").read_text()


def test_standard_output_gets_only_the_file(run):
    done = subprocess.run([*COMMAND, *DERIVE.split(), "--output", "/dev/stdout"], capture_output=True, check=True)
    architecture = json.JSONDecoder().decode(done.stdout.decode())
    assert architecture["choices"] == autonet.Architecture.load("runs/enas/architecture.json").to_dict()["choices"]


def test_damage_keeps_its_table_when_the_plot_is_named(run):
    cli(f"{DAMAGE} --output x.svg")
    assert "<svg" in Path("x.svg").read_text()
    assert "accuracy" in Path("x.csv").read_text().splitlines()[0]


def test_a_read_only_folder_gets_one_message(run):
    ordinary = ["setpriv", "--bounding-set", "-dac_override"] if os.geteuid() == 0 else []  # root could write anyway
    if ordinary and (not shutil.which("setpriv") or subprocess.run([*ordinary, "true"]).returncode):
        pytest.skip("root cannot give up its right to write here")
    Path("locked").mkdir(0o555)
    run.chmod(0o555)
    lines = [f"run {ON_PHOTOS} --trainer.default_root_dir locked", f"run --ckpt_path {run}"]
    lines += [f"{command} --output locked/new{ending}" for command, ending, _ in WRITERS]
    script = "import sys\nfrom lightning_autonet.cli import main\nfor line in sys.argv[1:]:\n"
    script += " try: main(line.split())\n except SystemExit as stop: print(stop.code, file=sys.stderr)"
    done = subprocess.run([*ordinary, COMMAND[0], "-c", script, *lines], capture_output=True, text=True, check=True)
    assert len(re.findall(r"^error: Cannot write .*Permission denied", done.stderr, re.MULTILINE)) == len(lines)


@pytest.mark.parametrize("command", [DRAW, DERIVE, DAMAGE, f"test --ckpt_path {BEST}", f"run {ON_PHOTOS}"])
def test_a_full_disk_gets_one_message_and_spoils_no_earlier_file(run, refusal, command):
    resource = pytest.importorskip("resource")
    for name in ("architecture.svg", "derived.json", "damage.csv"):
        Path(name).write_text("earlier")
    before, limits = snapshot(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50, limits[1]))
    try:
        message = refusal(command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Free some space" in message
    assert snapshot() == before


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no device that is always full")
def test_output_redirected_to_a_full_disk_gets_one_message():
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([*COMMAND, "presets"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert re.fullmatch(r"error: Cannot write.*No space left.*\n", done.stderr)


@pytest.mark.parametrize(
    "section",
    [
        *("model", "data", "trainer", "generator", "retrain", "study", "model.init_args", "data.init_args"),
        *("retrain.model", "retrain.trainer", "retrain.data", "model.init_args.space", "model.init_args.controller"),
        *("model.init_args.space.init_args", "generator.wiring", "data.init_args.augment"),
    ],
)
def test_an_empty_section_is_named(refusal, section):
    names = section.split(".")
    Path("mine.yaml").write_text("".join(f"{'  ' * depth}{name}:\n" for depth, name in enumerate(names)))
    preset = "randwire/digits" if "generator" in section else "enas/digits"
    message = refusal(f"compare --config {preset} --config mine.yaml --trainer.max_epochs 0 --study.seeds 1")
    assert re.search(f"{names[-1]}.* is empty", message)


@pytest.mark.parametrize("option", ["model.controller", "data.augment"])
def test_null_is_refused_where_settings_are_needed(refusal, option):
    assert f"{option.split('.')[1]} is empty" in refusal(f"run --config enas/digits --{option} null")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("trainer:\n  max_epochs: 1\ntrainer:\n  devices: 1\n", r"'trainer' is given twice\s.*line 3"),
        ("seed_everything:\xa01\ntrainer: {devices: 1}\n", "no-break spaces"),
        ("model: {init_args: {optimizer: AdamW}}", r"'adamw'.*AdamW\nSee --help for the options.\n\Z"),
    ],
)
def test_a_mistyped_file_gets_its_cause(refusal, content, cause):
    Path("mine.yaml").write_text(content, encoding="utf-8")
    assert re.search(cause, refusal("run --config randwire/digits --config mine.yaml"))


def test_null_may_be_written_for_an_optional_section():
    Path("mine.yaml").write_text("model: {init_args: {space: null}}")
    assert Job.parse(["enas/digits", "mine.yaml"], None).config["model"]["init_args"]["space"] is None


@pytest.mark.parametrize("content", ["", "# only a comment\n", "- a list\n", "just words"])
def test_a_file_without_settings_is_refused(refusal, content):
    Path("mine.yaml").write_text(content)
    assert "holds no settings" in refusal("run --config mine.yaml")


@pytest.mark.parametrize("depth", [200, 20_000])
@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "--config", "deep.yaml"],
        ["run", "--config", "DEEP"],
        ["run", "--config", "enas/digits", "--retrain.data", "DEEP"],
        ["run", "--config", "enas/digits", "--model.class_names=DEEP"],
        ["run", "--config", "enas/digits", "--retrain.dataDOTS", "1"],
        ["run", "--config", "enas/digits", "--retrain.architecture", "deep.yaml"],
        ["draw", "--architecture", "deep.yaml"],
        ["draw", "--config", "deep.yaml"],
        ["classify", "--images", ".", "--class_names", "DEEP"],
    ],
    ids=" ".join,
)
def test_deep_nesting_is_refused(refusal, arguments, depth):
    deep = '{"a": ' * depth + "1" + "}" * depth
    Path("deep.yaml").write_text(deep)
    assert "nested more than" in refusal(
        "", *(a.replace("DEEP", deep).replace("DOTS", ".a" * depth) for a in arguments)
    )


@pytest.mark.parametrize("command", ["run --ckpt_path runs/randwire", f"test --ckpt_path {BEST}", DRAW, DAMAGE])
def test_a_truncated_best_checkpoint_is_refused_before_any_work(run, refusal, command):
    os.truncate(BEST, 5000)
    before = snapshot()
    assert re.search(r"best.ckpt .*cut short", refusal(command))
    assert snapshot() == before


@pytest.mark.parametrize(
    ("command", "option"),
    [
        (DERIVE, "candidates"),
        ("run --config enas/digits", "model.candidates"),
        ("run --config matching/glyphs", "data.episodes_per_batch"),
        ("run --config matching/glyphs", "data.test_episodes"),
        ("compare --config randwire/digits", "study.seeds"),
    ],
)
@pytest.mark.parametrize("count", [0, 10**12])
def test_an_absurd_count_is_refused(run, refusal, command, option, count):
    assert f"{option.split('.')[-1]} must be" in refusal(f"{command} --{option} {count}")
    assert len(list(Path("runs").iterdir())) == 2


def test_a_class_name_that_is_not_utf8_is_refused_before_training(refusal):
    write_classes("photos")
    Path("photos/cat").rename(os.fsdecode(b"photos/caf\xe9"))
    assert "UTF-8" in refusal(f"run {ON_PHOTOS}")
    assert not Path("runs").exists()


def test_a_tilde_is_the_home_folder_in_every_path(run, monkeypatch):
    home = Path.cwd()
    monkeypatch.setenv("HOME", str(home))
    shutil.copy(ROOT / "configs/randwire/folder.yaml", "mine.yaml")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    paths = f"--config ~/mine.yaml --data.root ~/photos --init_from ~/{BEST} --trainer.default_root_dir ~/new"
    cli(f"run {paths} --model.channels 4 --model.nodes 5 {BRIEF}")
    [folder] = (home / "new").iterdir()
    cli(f"run --ckpt_path ~/new/{folder.name} --trainer.max_epochs 2")
    cli(f"test --ckpt_path ~/new/{folder.name}/checkpoints/best.ckpt")
    cli("draw --architecture ~/runs/enas/architecture.json --output ~/a.svg")
    cli(f"derive --ckpt_path ~/{SEARCH} --output ~/b.json")
    cli(f"damage --ckpt_path ~/{BEST} --max_batches 1 --output ~/c.csv")
    assert all((home / name).exists() for name in ("a.svg", "b.json", "b.ranking.json", "c.csv", "c.svg"))
    assert not list(Path().iterdir())


class Waiting(Callback):
    """Holds the second epoch back until a signal has been sent."""

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            Path("waiting").touch()
            while not Path("sent").exists():
                time.sleep(0.01)


@pytest.mark.parametrize(("command", "stop"), [("run", signal.SIGINT), ("compare --study.seeds 1", signal.SIGTERM)])
def test_a_stopped_job_prints_the_command_that_finishes_it(command, stop):
    options = f"{SMALL_RANDWIRE} {BRIEF} --trainer.max_epochs 3 --trainer.callbacks {__name__}.Waiting"
    with subprocess.Popen(
        [*COMMAND, *f"{command} {options}".split()],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),  # a background job ignores it
    ) as process:
        while not Path("waiting").exists():
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(stop)
        if stop == signal.SIGINT:
            process.wait(timeout=60)
        Path("sent").touch()
        said = process.communicate(timeout=60)[1]
    assert process.returncode == 128 + stop
    assert "Traceback" not in said
    [folder] = Path("runs").iterdir()
    assert not (folder / "results.json").exists()
    assert cli("", *shlex.split(said.partition("To go on: lightning-autonet ")[2])) == folder
    assert results_of(folder)


def test_redirected_output_has_a_line_an_epoch(capsys):
    cli(f"run {SMALL_RANDWIRE} --trainer.max_epochs 3 --trainer.limit_train_batches 4")
    printed = "".join(capsys.readouterr())
    assert re.findall(r"^Epoch (\d)/3: train/loss \S+, val/", printed, re.MULTILINE) == ["1", "2", "3"]
    assert "\r" not in printed
    assert len(printed) < 2000


def test_a_refused_option_exits_with_2_and_other_bad_input_with_1():
    with pytest.raises(SystemExit) as stop:
        cli("run --config randwire/digits --model.chanels 3")
    assert stop.value.code == 2
    with pytest.raises(SystemExit) as stop:
        cli("run --config randwire/digits --model.lr -1")
    assert isinstance(stop.value.code, str)  # which Python prints, exiting with 1
