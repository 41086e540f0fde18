import hashlib
import io
import pickle
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import CIFAR10

from lightning_autonet import EpisodicDataModule, ImageDataModule, InputError, TextDataModule
from lightning_autonet.data.sources import published, text
from lightning_autonet.data.sources.downloads import fetch
from tests.helpers import write_classes


def md5(path):
    return hashlib.md5(Path(path).read_bytes()).hexdigest()


@pytest.fixture
def omniglot_server(server, monkeypatch):
    folder, url = server
    png = io.BytesIO()
    Image.new("1", (105, 105), 1).save(png, "PNG")
    for part, alphabets in {"images_background": ["Greek", "Hebrew"], "images_evaluation": ["Keble"]}.items():
        with zipfile.ZipFile(folder / f"{part}.zip", "w") as archive:
            for name in (f"{a}/character{c:02}/{n}.png" for a in alphabets for c in range(2) for n in range(6)):
                archive.writestr(f"{part}/{name}", png.getvalue())
        monkeypatch.setitem(published.OMNIGLOT_MD5, part, md5(folder / f"{part}.zip"))
    monkeypatch.setattr(published, "OMNIGLOT_URL", url)
    return folder


def test_omniglot_downloads_once_and_reads_as_zips_or_folders(omniglot_server):
    def test_classes(root):
        data = EpisodicDataModule("omniglot", root, image_size=28)
        assert data.spec.shape == (0, 1, (28, 28))
        return data.splits["test"].names

    assert test_classes(None) == ("Keble/character00", "Keble/character01")
    for archive in omniglot_server.iterdir():
        shutil.unpack_archive(archive, "unpacked")
        archive.unlink()
    assert test_classes(None) == test_classes("unpacked")


def test_a_cut_download_or_archive_leaves_nothing_and_says_what_to_do(omniglot_server):
    archive = omniglot_server / "images_background.zip"
    archive.write_bytes(archive.read_bytes()[:500])
    with pytest.raises(InputError, match=r"checksum is wrong.*save it as .*data.images_background.zip"):
        EpisodicDataModule("omniglot").setup()
    assert list(Path("data").iterdir()) == []
    with pytest.raises(InputError, match=r"images_background\.zip is damaged"):
        EpisodicDataModule("omniglot", omniglot_server).setup()


def test_a_failed_download_says_where_the_file_goes(server):
    with pytest.raises(InputError, match=r"404.*save it as here\.zip"):
        fetch(f"{server[1]}/absent.zip", Path("here.zip"), "0")


def test_cifar10_downloads_in_its_official_format(server, monkeypatch):
    folder, url = server
    pixels = np.random.default_rng(0).integers(0, 256, (20, 3072), np.uint8)
    batch = {"data": pixels, "labels": [0, 1] * 10}
    inner = folder / CIFAR10.base_folder
    inner.mkdir()
    for name, content in {
        "data_batch_1": batch,
        "test_batch": batch,
        "batches.meta": {"label_names": ["a", "b"]},
    }.items():
        (inner / name).write_bytes(pickle.dumps(content))
    with tarfile.open(folder / "cifar.tar.gz", "w:gz") as archive:
        archive.add(inner, inner.name)
    monkeypatch.setattr(published, "CIFAR10_URL", f"{url}/cifar.tar.gz")
    monkeypatch.setattr(CIFAR10, "tgz_md5", md5(folder / "cifar.tar.gz"))
    monkeypatch.setattr(CIFAR10, "train_list", [["data_batch_1", md5(inner / "data_batch_1")]])
    monkeypatch.setattr(CIFAR10, "test_list", [["test_batch", md5(inner / "test_batch")]])
    monkeypatch.setitem(CIFAR10.meta, "md5", md5(inner / "batches.meta"))

    data = ImageDataModule("cifar10")
    assert data.spec.names == ("a", "b")
    assert torch.equal(data.splits["test"].pixels[20:].flatten(1), torch.from_numpy(pixels))
    assert sorted(data.splits["test"].rows.tolist()) == list(range(20, 40))
    assert len(data.splits["train"]) + len(data.splits["val"]) == 20  # as published, though they repeat the test


def test_an_archive_cannot_write_outside_its_folder():
    Path("root").mkdir()
    with tarfile.open(Path("root", CIFAR10.filename), "w:gz") as archive:
        archive.addfile(tarfile.TarInfo("../escaped"))
    with pytest.raises(InputError, match="damaged"):
        ImageDataModule("cifar10", "root").setup()
    assert not Path("escaped").exists()


def test_penn_treebank_downloads(server, monkeypatch):
    folder, url = server
    monkeypatch.setattr(text, "PTB_URL", url)
    for split, (name, _) in text.PTB_FILES.items():
        (folder / name).write_text(" N a.m. <unk> \n" * 20)
        monkeypatch.setitem(text.PTB_FILES, split, (name, md5(folder / name)))
    assert TextDataModule("ptb", batch_size=2, window=4).spec.names == ("<eos>", "<unk>", "N", "a.m.")


def test_mini_imagenet_follows_its_lists():
    Path("mini").mkdir()
    for split, names in {"train": "ab", "val": "cd", "test": "ef"}.items():
        files = [
            file.rename(f"mini/{file.parent.name}{file.name}") for file in write_classes(split, names, 6).rglob("*.png")
        ]
        Path(f"mini/{split}.csv").write_text("filename,label\n" + "".join(f"{f.name},{f.name[0]}\n" for f in files))
    data = EpisodicDataModule("mini-imagenet", "mini")
    data.setup()
    assert data.splits["test"].names == ("e", "f")
    Path("mini/e00.png").unlink()
    with pytest.raises(InputError, match=r"e00\.png"):
        EpisodicDataModule("mini-imagenet", "mini").setup()


def test_the_vinyals_split_is_the_published_one(real_data):
    shutil.unpack_archive(real_data / "omniglot" / "vinyals-splits.tar.xz", filter="data")
    classes = {name for _, name in published.omniglot(real_data / "omniglot")}
    for split, count in {"train": 1028, "val": 172, "test": 423}.items():
        listed = {line.rpartition("/")[0] for line in Path(f"splits/vinyals/{split}.txt").read_text().split()}
        assert {name for name in classes if published.vinyals_split(name) == split} == listed
        assert len(listed) == count


def test_penn_treebank_has_its_published_counts(real_data):
    shutil.unpack_archive(real_data / "ptb.tar.xz", filter="data")
    data = TextDataModule("ptb", ".")
    assert data.vocab_size == 10_000
    assert [len(data.splits[split]) - 1 for split in ("train", "val", "test")] == [929_589, 73_760, 82_430]
