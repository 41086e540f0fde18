import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from lightning_autonet import ImageDataModule
from tests.data.helpers import assert_same_data
from tests.helpers import write_classes


def test_a_dataset_equals_its_folder():
    root = write_classes("set")
    assert_same_data(ImageDataModule(ImageFolder(root)), ImageDataModule(root=root))


def test_datasets_keep_their_values_and_any_labels():
    images = torch.randn(12, 2, 8, 8)
    data = ImageDataModule(Subset(TensorDataset(images, torch.tensor([30, 4, 200] * 4)), range(12)))
    assert data.spec.names == ("4", "30", "200")
    assert torch.equal(data.splits["train"].pixels, images)
    arrays = [(np.full((8, 8, 3), (n, 0, 0), np.uint8), "ab"[n % 2]) for n in range(10)]
    assert ImageDataModule(arrays).spec.shape == (2, 3, (8, 8))


def test_a_datasets_random_transform_is_not_frozen():
    flip = transforms.Compose([transforms.RandomHorizontalFlip(), transforms.ToTensor()])
    data = ImageDataModule(ImageFolder(write_classes("set"), flip), num_workers=0)
    loader = data.train_dataloader()
    seen = {image.numpy().tobytes() for _ in range(4) for images, _ in loader for image in images}
    assert len(seen) > len(data.splits["train"])
