import torch

from lightning_autonet import Augmentation
from tests.helpers import patterns


def test_shifts_are_whole_pixels_drawn_for_each_image():
    images = torch.zeros(400, 1, 8, 8)
    images[:, 0, 4, 4] = 1
    shifted = Augmentation(shift=0.25)(images, torch.zeros(1))
    assert {tuple(place) for place in shifted.nonzero()[:, 2:].tolist()} == {
        (y, x) for y in range(2, 7) for x in range(2, 7)
    }
    assert shifted.sum() == 400


def test_flips_warps_and_cutouts_are_drawn_for_each_image():
    images, mean = patterns(1, 1000, 3, noise=0).tensors[0], torch.tensor([2.0, 3, 4])
    flipped = Augmentation(flip=True)(images, mean)
    mirrored, unchanged = ((flipped == target).flatten(1).all(1) for target in (images.flip(3), images))
    assert (mirrored ^ unchanged).all()
    assert 440 < mirrored.sum() < 560
    assert len(Augmentation(rotate=20)(images, mean).unique(dim=0)) > 990
    torch.testing.assert_close(Augmentation(rotate=1e-6)(images, mean), images)
    blanked = (Augmentation(cutout=0.5)(images, mean) == mean.view(3, 1, 1)).all(1).sum((1, 2))
    assert (blanked.min(), blanked.max()) == (4, 16)
