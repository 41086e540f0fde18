"""Nothing is lost to an output, and no output is lost."""

import csv
import io
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.helpers import COMMAND, cli

needs_a_full_device = pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")


@pytest.fixture(autouse=True)
def inputs(isolated, checkpoint, photos):
    shutil.copy(checkpoint("randwire"), "model.ckpt")
    shutil.copytree(photos / "cat", "new")
    for name in ("cat", "dog"):
        shutil.copytree(photos / name, f"support/{name}")


CLASSIFY = "classify --ckpt_path model.ckpt --images new"


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_no_input_is_replaced_under_any_name(monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    Path("link.csv").symlink_to("new/03.png")
    Path("hard.csv").hardlink_to("model.ckpt")
    Path("example.onnx").symlink_to("support/dog/01.png")
    Path("beside.pt2.json").symlink_to("model.ckpt")
    shutil.copy("model.ckpt", "model.pt2")
    before = contents()
    outputs = ("model.ckpt", "~/model.ckpt", "new/../new/00.png", "support/cat/00.png", "link.csv", "hard.csv")
    for line in [
        *(f"{CLASSIFY} --support support --output {output}" for output in outputs),
        "export --ckpt_path model.pt2",
        "export --ckpt_path model.ckpt --output beside.pt2",
        "export --ckpt_path model.ckpt --support support --output example.onnx",
    ]:
        with pytest.raises(SystemExit, match="would replace the input"):
            cli(line)
    assert contents() == before


@pytest.mark.parametrize("line", [f"{CLASSIFY} --output new", "export --ckpt_path model.ckpt --output made.pt2/"])
def test_a_folder_is_no_output(line):
    with pytest.raises(SystemExit, match="is a folder"):
        cli(line)


def test_links_and_pipes_are_written_through(monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    Path("link.csv").symlink_to("target.csv")
    cli("classify --ckpt_path ~/model.ckpt --images ~/new --output ~/link.csv")
    os.mkfifo("pipe")
    received = []
    reader = threading.Thread(target=lambda: received.append(Path("pipe").read_text()), daemon=True)
    reader.start()
    cli("classify --ckpt_path model.ckpt --images ~/new --output pipe")
    reader.join(10)
    assert Path("link.csv").is_symlink()
    assert Path("pipe").is_fifo()
    assert received == [Path("target.csv").read_text()]
    assert len(received[0].splitlines()) == 11


def test_an_earlier_table_stays_if_no_image_can_be_read():
    Path("labels.csv").write_text("earlier")
    Path("broken.png").write_text("?")
    with pytest.raises(SystemExit, match=r"1 image got no label\.\n"):
        cli("classify --ckpt_path model.ckpt --images broken.png --output labels.csv")
    assert Path("labels.csv").read_text() == "earlier"


def test_files_that_are_left_out_are_named_apart_from_the_table(capsys):
    Path("new/shot.cr2").touch()
    Path("support/dog/scan.pdf").touch()
    capsys.readouterr()
    cli(f"{CLASSIFY} --support support")
    out, err = capsys.readouterr()
    assert len(out.splitlines()) == 11
    assert "new/shot.cr2" in err
    assert "support/dog/scan.pdf" in err


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_a_redirected_table_is_utf_8_whatever_the_locale(encoding, photos, monkeypatch):
    names = ["new/a\rb.png", os.fsdecode(b"new/\xe9.png")]
    for name in names:
        shutil.copy(photos / "猫/00.png", name)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(redirected := io.BytesIO(), encoding))
    cli(CLASSIFY)
    table = redirected.getvalue()
    cli(f"{CLASSIFY} --output 猫.csv")
    assert Path("猫.csv").read_bytes() == table
    rows = csv.reader(io.StringIO(table.decode("utf-8", "surrogateescape"), newline=""))
    assert [row[:2] for row in rows][-2:] == [[name, "猫"] for name in names]


@needs_a_full_device
def test_a_full_standard_output_gives_one_message():
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([*COMMAND, *CLASSIFY.split()], stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.returncode == 1
    assert [line[:39] for line in done.stderr.splitlines()] == ["error: Cannot write the standard output"]


@pytest.mark.parametrize("line", [f"{CLASSIFY} --output kept", "export --ckpt_path model.ckpt --output kept.pt2"])
def test_a_disk_that_fills_gives_one_message_and_keeps_the_earlier_files(line):
    resource = pytest.importorskip("resource")
    for name in ("kept", "kept.pt2", "kept.pt2.json"):
        Path(name).write_text("earlier")
    before, limits = contents(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(SystemExit, match=r"^error: Cannot write kept(\.pt2)?: File too large"):
            cli(line)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents() == before
