import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from lightning_autonet import ImageDataModule, InputError
from tests.data.helpers import contents, loaded, pixels_of, save
from tests.helpers import write_classes


def test_large_photos_are_scaled_down_in_their_own_shape():
    assert ImageDataModule(root=write_classes("set", each=3, size=(224, 896))).spec.image_size == (112, 448)


def write_strips(*sizes):
    """Dark pictures with a bright mark at the left end."""
    random = np.random.default_rng(0)
    for number in range(12):
        pixels = random.integers(60, 100, sizes[number % len(sizes)])
        pixels[:, : pixels.shape[1] // 8] = 255
        save(f"set/{number % 2}/{number}.png", pixels)


@pytest.mark.parametrize(("sizes", "chosen"), [([(32, 160)], "squeeze"), ([(32, 160), (160, 32), (64, 64)], "pad")])
def test_default_framing_keeps_the_whole_picture(sizes, chosen):
    write_strips(*sizes)
    data = loaded(image_size=64)
    assert data.spec.preprocessing.framing == chosen
    assert (data.splits["train"].pixels.amax((1, 2, 3)) > 200).all()


@pytest.mark.parametrize(("framing", "corner", "brightest"), [("crop", 80, 80), ("pad", 0, 255), ("squeeze", 255, 255)])
@pytest.mark.parametrize("as_tensors", [False, True])
def test_each_framing(framing, corner, brightest, as_tensors):
    write_strips((32, 160))
    source = {"dataset": ImageFolder("set", v2.PILToTensor())} if as_tensors else {"root": "set"}
    image = contents(ImageDataModule(**source, image_size=32, framing=framing))["test"][0][0, 0] * 255
    assert (image[0, 0], image.max()) == pytest.approx((corner, brightest), abs=25)


def test_a_models_framing_and_size_hold_for_its_test():
    write_strips((32, 160))
    trained, data = loaded(image_size=16, framing="pad"), ImageDataModule(root="set")
    data.prepare_for(trained.spec, "test")
    torch.testing.assert_close(contents(data)["test"], contents(trained)["test"])


def test_a_training_transform_is_drawn_anew_and_spares_evaluation():
    plain = loaded(write_classes("set"))
    data = loaded(train_transform=v2.RandomHorizontalFlip(), num_workers=0)
    loader = data.train_dataloader()
    seen = {image.numpy().tobytes() for _ in range(12) for images, _ in loader for image in images}
    assert len(seen) == 2 * len(data.splits["train"])
    torch.testing.assert_close(contents(data)["test"], contents(plain)["test"])


def test_an_evaluation_transform_decides_the_pixels_and_the_size():
    steps = [v2.CenterCrop((4, 6)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.1])]
    transform, file = v2.Compose(steps), write_classes("set") / "cat" / "00.png"
    data = loaded(eval_transform=transform)
    torch.testing.assert_close(pixels_of(data, file), transform(Image.open(file)))
    assert (data.spec.image_size, data.spec.preprocessing) == ((4, 6), None)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (v2.Compose([transforms.ToTensor(), v2.Normalize([0.5], [0.1])]), "evaluation would not"),
        (lambda image: {"image": image}, "gave a dict"),
    ],
)
def test_a_training_transform_that_cannot_work_is_refused(transform, message):
    with pytest.raises(InputError, match=message):
        loaded(write_classes("set"), train_transform=transform)
