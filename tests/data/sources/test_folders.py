import os
import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image

from lightning_autonet import ImageDataModule, InputError
from lightning_autonet.data.sources.tree import read_tree
from tests.data.helpers import assert_same_data, contents, files_of, loaded, write_photos
from tests.helpers import write_classes


@pytest.mark.parametrize("validation", ["val", "valid", "Validation"])
def test_given_splits_are_kept_and_a_missing_class_shifts_no_label(validation):
    write_classes("set/train", ("ant", "bee", "cow"))
    write_photos(f"set/{validation}/bee", f"set/{validation}/cow", each=2)
    data = contents(ImageDataModule(root="set"))
    assert sorted(data["val"][1].tolist()) == [1, 1, 2, 2]
    assert (len(data["train"][1]), len(data["test"][1])) == (24, 6)


def test_train_can_be_the_name_of_a_class():
    assert ImageDataModule(root=write_classes("set", ("car", "train"))).spec.names == ("car", "train")


def test_a_folder_as_people_keep_it_equals_a_clean_one():
    clean = write_classes("clean", ("café au lait", "猫"))
    messy = Path(shutil.copytree(clean, "messy"))
    files = sorted((messy / "猫").iterdir())
    files[0].rename(files[0].with_suffix(".PNG"))
    for file, suffix in zip(files[1:4], (".bmp", ".tiff", ".webp"), strict=True):
        Image.open(file).save(file.with_suffix(suffix), lossless=True)
        file.unlink()
    Image.open(files[4]).convert("RGBA").save(files[4])
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.open(files[5]).transpose(Image.Transpose.ROTATE_90).save(files[5], exif=turned)
    (messy / "猫" / "more").mkdir()
    files[9].rename(messy / "猫" / "more" / "09.png")
    (messy / "café au lait").rename(messy / "cafe\u0301 au lait")
    for clutter in (".DS_Store", "猫/Thumbs.db", "猫/._00.png", "__MACOSX/x/a.png", "猫/.ipynb_checkpoints/a.png"):
        (messy / clutter).parent.mkdir(parents=True, exist_ok=True)
        (messy / clutter).write_text("clutter")
    assert_same_data(ImageDataModule(root=clean), ImageDataModule(root=messy))


def test_bad_folders_are_named():
    Path("empty").mkdir()
    (write_classes("broken") / "cat" / "03.png").write_bytes(b"not an image")
    write_classes("odd/train"), write_classes("odd/test", ("cat", "emu")), write_classes("untrained/test")
    for root, message in [
        (None, "--data.root"),
        ("absent", "absent is not a folder"),
        ("empty", "no class folders"),
        ("broken", "03.png"),
        ("odd", "no training images: emu"),
        ("untrained", "no train folder"),
        (write_classes("single", ("cat",)), "two classes"),
    ]:
        with pytest.raises(InputError, match=message):
            ImageDataModule(root=root).setup()


def sizes(data):
    return [len(data.splits[split]) for split in ("train", "val", "test")]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set", "test_set"),
        ("Training Data", "Testing Data"),
        ("TRAIN", "TEST"),
        ("trainval", "test"),
        ("trainset", "testset"),
        ("train2017", "test2017"),
        ("TrainImages", "TestImages"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("birds_train", "birds_test"),
        ("archive/v2/train", "archive/v2/holdout"),
    ],
)
def test_splits_by_their_other_names_are_not_classes(train, test):
    write_classes(f"set/{train}")
    given = write_photos(f"set/{test}/cat", f"set/{test}/dog", each=3)
    data = loaded()
    assert data.spec.names == ("cat", "dog")
    assert files_of(data, "test") == {file.absolute() for file in given}


def test_eval_beside_test_is_the_validation_split():
    write_classes("set/train"), write_photos("set/eval/cat", "set/eval/dog", each=2)
    write_photos("set/test/cat", "set/test/dog", each=3)
    assert sizes(loaded()) == [20, 4, 6]


def test_masks_beside_a_classs_images_are_left_out_and_named(capsys):
    images = write_photos("set/covid/images", "set/mask/images", each=10)
    write_photos("set/covid/masks", "set/mask/masks")
    data = loaded()
    assert (data.listing.keys, sizes(data)) == ([str(file.absolute()) for file in images], [14, 2, 4])
    assert "masks, with 5 images, which are masks" in capsys.readouterr().out


@pytest.mark.parametrize(("second", "is_noted"), [("cat dog", True), ("ann bob", False)])
def test_subfolders_that_may_be_the_classes_are_pointed_out(second, is_noted, capsys):
    write_photos("set/lernen/cat", "set/lernen/dog", *(f"set/probe/{name}" for name in second.split()))
    loaded()
    assert ("every class has the subfolders" in capsys.readouterr().out) == is_noted


def test_splits_inside_each_class_are_kept():
    write_photos("set/cat/train", "set/dog/train", each=10), write_photos("set/cat/test", "set/dog/test", each=3)
    assert sizes(loaded()) == [18, 2, 6]


def test_classes_that_only_sound_like_splits_are_classes():
    names = ("bus", "steam_train", "test tube", "valley")
    assert loaded(write_classes("set", names)).spec.names == names


@pytest.mark.parametrize("wrapper", ["archive", "photos/photos", "train"])
def test_wrapper_folders_change_nothing(wrapper):
    write_classes(f"wrapped/{wrapper}"), write_classes("wrapped/__MACOSX/archive")
    Path("wrapped/README.md").touch()
    assert_same_data(loaded("wrapped"), loaded(write_classes("set")))


@pytest.mark.parametrize("unlabelled", ["test", "test/images", "test/test", "test1/unknown", "pred"])
def test_an_unlabelled_folder_beside_the_splits_is_left_out_and_named(unlabelled, capsys):
    write_classes("set/train"), write_photos("set/valid/cat", "set/valid/dog", f"set/{unlabelled}")
    assert sizes(loaded()) == [16, 10, 4]
    assert f"{unlabelled.split('/')[0]}, with 5 images, which has no labels" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("folders", "message"),
    [
        ("cat dog test", "may be unlabelled images, or a class called 'test'"),
        ("cat dog Unlabeled", "may be unlabelled images"),
        ("train test", "no class folders"),
        ("cat dog backup/cat backup/dog", "may be a copy of the set"),
        ("train/cat train/dog training/cat training/dog", "both train and training"),
        ("fold1/cat fold1/dog fold2/cat fold2/dog", "fold1 may be a class, or hold the classes cat, dog"),
        ("archive/cat archive/dog samples", "archive may be a class, or hold the classes cat, dog"),
        ("1 1.0 2", "'1' and '1.0' differ only"),
        ("cat cat. dog", "'cat' and 'cat.' differ only"),
        ("images masks", "masks may hold the masks"),
        ("train/a train/b car/a car/b", "may be the training split, or a class"),
        ("train/cat train/dog test/Cat test/dog", "differ only in case"),
    ],
)
def test_an_ambiguous_layout_is_refused_with_its_cause(folders, message):
    write_photos(*(f"set/{folder}" for folder in folders.split()))
    with pytest.raises(InputError, match=message):
        loaded()


@pytest.mark.parametrize("target", ["../dog", "..", "../dog/0.png"])
def test_a_link_that_pulls_in_another_class_is_refused(target):
    write_photos("set/cat", "set/dog")
    Path("set/cat/more.png").symlink_to(target)
    with pytest.raises(InputError, match=r"link.*class"):
        loaded()


def test_links_to_images_elsewhere_are_followed():
    write_photos("set/cat", "store/dog", "store/kittens")
    Path("set/dog").symlink_to("../store/dog"), Path("set/cat/young").symlink_to("../../store/kittens")
    Path("set/cat/again").symlink_to(".")
    assert sum(sizes(loaded())) == 15


def test_an_unreadable_subfolder_is_refused():
    write_photos("set/cat", "set/dog", "set/dog/private")
    Path("set/dog/private").chmod(0)
    Path().chmod(0o755)
    user = os.geteuid()
    os.seteuid(user or 65534)  # root can read anything
    try:
        with pytest.raises(InputError, match=r"Cannot read the folder set/dog/private: Permission denied"):
            read_tree(Path("set"))
    finally:
        os.seteuid(user)
        Path("set/dog/private").chmod(0o700)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_class_name_must_be_utf_8_but_a_files_need_not():
    write_photos("set/cat", "set/dog")[0].rename(os.fsdecode(b"set/cat/caf\xe9.png"))
    assert sum(sizes(loaded())) == 10
    Path("set/dog").rename(os.fsdecode(b"set/caf\xe9"))
    with pytest.raises(InputError, match="not UTF-8"):
        loaded()
