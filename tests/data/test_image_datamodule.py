from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.utils.data import TensorDataset

from lightning_autonet import Augmentation, ImageDataModule, InputError
from tests.data.helpers import assert_same_data, contents, loaded, save, write_photos
from tests.helpers import patterns, write_classes


def test_splits_follow_split_seed_alone():
    first = ImageDataModule("digits")
    torch.manual_seed(1)
    assert_same_data(first, ImageDataModule("digits"))
    assert not torch.equal(contents(first)["test"][0], contents(ImageDataModule("digits", split_seed=1))["test"][0])
    assert first.splits["train"].pixels.dtype == torch.uint8
    assert (first.spec.shape, sum(map(len, first.splits.values()))) == ((10, 1, (8, 8)), 1797)


def test_streaming_through_workers_gives_the_batches_that_memory_does():
    root, batches = write_classes("set"), []
    for memory in (2, 0):
        torch.manual_seed(0)
        data = ImageDataModule(
            root=root, batch_size=4, augment=Augmentation(shift=0.2), max_memory_gb=memory, num_workers=2
        )
        loader = data.train_dataloader()
        assert loader.num_workers == (0 if memory else 2)
        batches.append([*loader, *loader, *data.test_dataloader()])
    torch.testing.assert_close(*batches)


def test_each_epoch_has_each_image_once_in_a_new_order():
    dataset = TensorDataset(torch.arange(24.0).view(24, 1, 1, 1), torch.arange(24) % 2)
    loader = ImageDataModule(dataset, batch_size=4, val_fraction=0, test_fraction=0).train_dataloader()
    first, second = (torch.cat([images.flatten() for images, _ in loader]).tolist() for _ in range(2))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(24))


@pytest.mark.parametrize("threshold", ["collection.THREADED_PIXELS", "pictures.FORKED_IMAGES"])
def test_decoding_in_parallel_gives_the_same_data_and_names_a_bad_file(threshold, monkeypatch):
    expected = loaded(write_classes("set", each=100))
    monkeypatch.setattr(f"lightning_autonet.data.{threshold}", 1)
    assert_same_data(data := loaded(), expected)
    assert data.spec.split == expected.spec.split
    Path("set/dog/98.png").write_text("no image")
    with pytest.raises(InputError, match=r"Cannot read the image .*98\.png") as refusal:
        loaded()
    assert "Traceback" not in str(refusal.value)


@pytest.mark.parametrize("coloured", [0, 1])
def test_a_set_gets_the_same_channels_and_split_in_memory_and_streamed(coloured):
    for number, file in enumerate(write_photos("set/a", "set/b", each=50)):
        if not (coloured and number == 77):
            save(file, Image.open(file).convert("L").convert("RGB"))
    assert_same_data(loaded(), streamed := loaded(max_memory_gb=0))
    assert streamed.spec.in_channels == (3 if coloured else 1)


def test_the_listing_is_described_before_any_image_is_decoded(capsys):
    write_photos("set/cat", each=20), write_photos("set/dog", each=10), write_photos("set", each=1)
    Path("set/empty").mkdir(), Path("set/cat/scan.dcm").touch()
    Path("set/dog/3.png").write_bytes(Path("set/dog/3.png").read_bytes()[:-60])
    with pytest.raises(InputError, match=r"3\.png"):
        loaded()
    said = capsys.readouterr().out
    for line in ("30 images in 2 classes: cat 20, dog 10", "test 6 (drawn with split_seed 0)", "8 high, 8 wide"):
        assert line in said
    left_out = [line for line in said.splitlines() if line.startswith("left out: ")]
    assert [Path(line.split()[-1]).name for line in left_out] == ["0.png", "empty", "scan.dcm"]


def test_a_root_may_start_with_a_tilde(monkeypatch):
    monkeypatch.setenv("HOME", str(write_classes("home/set").absolute().parent))
    assert loaded("~/set").spec.names == ("cat", "dog")


@pytest.mark.parametrize(("least", "batches"), [(0, 6), (60, 6), (150, 15), (10_000, 24)])
def test_an_epoch_of_a_small_set_goes_through_it_up_to_four_times(least, batches):
    images = patterns(3, 20)
    data = ImageDataModule(images, batch_size=10, min_epoch_images=least, val_fraction=0, test_fraction=0)
    data.setup()
    epoch = torch.cat([pixels for pixels, _ in data.train_dataloader()])
    counts = epoch.unique(dim=0, return_counts=True)[1]
    assert (len(epoch), len(counts)) == (10 * batches, 60)
    assert counts.max() - counts.min() <= 1


def test_statistics_taken_in_parts_are_those_of_the_whole(monkeypatch):
    monkeypatch.setattr("lightning_autonet.data.labelled_images.STATISTICS_PART_PIXELS", 6 * 64)
    pixels = torch.rand(30, 3, 8, 8) * torch.rand(30, 3, 1, 1)
    spec = ImageDataModule(TensorDataset(pixels, torch.arange(30) % 2), val_fraction=0, test_fraction=0).spec
    torch.testing.assert_close(torch.tensor([spec.std, spec.mean]), torch.stack(torch.std_mean(pixels, (0, 2, 3))))
