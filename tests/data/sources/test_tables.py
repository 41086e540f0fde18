from pathlib import Path

import pytest

from lightning_autonet import InputError
from tests.data.helpers import files_of, loaded, photo, save, write_photos

NAMES = ("café, noir", "dog")
LABELS = {f"{number:03}.png": NAMES[number % 2] for number in range(20)}


@pytest.fixture(autouse=True)
def images(isolated):
    for name in LABELS:
        save(f"set/images/{name}", photo(name, (8, 8)))


def table(header, line, end="\n", encoding="utf-8"):
    rows = enumerate(LABELS.items())
    lines = [line.format(file=file, n=n, label=label, odd=n % 2, even=1 - n % 2) for n, (file, label) in rows]
    Path("set/labels.csv").write_bytes(end.join([*filter(None, [header]), *lines, ""]).encode(encoding))
    return "set/labels.csv"


@pytest.mark.parametrize(
    "form",
    [
        ("image,label", '{file},"{label}"'),
        ("", '{file},"{label}"'),
        ("Datei;Sorte", "{file};{label}", "\r\n", "utf-8-sig"),
        ("Class\tFile name", "{label}\t{file}", "\r\n", "utf-16"),
        ("sep=;\nMy photos;;\n;;\nid;Label;", " {n} ; {label} ;\n;;"),
        (",path,category,width", '{n},images\\{file},"{label}",8', "\r"),
        ("", 'images/{file} "{label}"'),
        ("id;label", "{n}.0;{label}"),
        ("image;subject", "{file};{label}"),
        ('filename,"café, noir", dog', "{file},{even}.0, {odd}"),
        ("image,dx,dataset", '/old/home/images/{file},"{label}",clinic{odd}'),
    ],
)
def test_a_table_as_spreadsheets_save_it(form):
    data = loaded(labels=table(*form))
    assert {Path(path).name: label for path, label, _ in data.split_table()} == LABELS


def test_a_table_alone_names_its_folder_and_may_start_with_a_tilde(monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    assert loaded(None, labels="~/" + table("image;label", "{file};{label}")).spec.names == NAMES


@pytest.mark.parametrize(("column", "group_by"), [("farm", "farm"), ("Patient ID", "auto"), ("group", "auto")])
def test_split_and_group_columns_are_followed(column, group_by):
    lines = [f"{file};{n % 2};{'Test' if n < 4 else 'training'};p{n // 4}" for n, file in enumerate(LABELS)]
    Path("labels.csv").write_text("\n".join([f"image;label;split;{column}", *lines]))
    data = loaded(labels="labels.csv", group_by=group_by)
    assert {int(file.stem) for file in files_of(data, "test")} == {0, 1, 2, 3}
    patients = [int(file.stem) // 4 for file in files_of(data, "val")]
    assert patients == patients[:1] * 4


def test_split_folders_are_kept_when_one_table_labels_both():
    Path("set/images").rename("set/train"), Path("set/test").mkdir()
    moved = {Path("set/train", name).rename(f"set/test/{name}").absolute() for name in list(LABELS)[:6]}
    assert files_of(loaded(labels=table("image;label", "{file};{label}")), "test") == moved


def test_what_a_table_leaves_out_is_named(capsys):
    text = Path(table("image;label", "{file};{label}")).read_text(encoding="utf-8")
    text = text.replace("001.png;dog", "001.png;").replace("003.png", "gone.png")
    Path("labels.csv").write_text(text, encoding="utf-8")
    assert len(loaded(labels="labels.csv").listing) == 18
    said = capsys.readouterr().out
    for reason in ("with no label", "'gone.png' (line 5)", "that labels.csv does not list"):
        assert reason in said


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (("image,label", "{file},{label}"), "Line 2 .* more cells than the header"),
        (("image;colour;kind", "{file};red;{label}"), "name that column label"),
        (("image;label", "{file};{label}\n000.png;cow"), "Lines 2 and 3 .* disagree"),
        (("image;label;split", "{file};{label};fold{odd}"), "has the split 'fold0'"),
        (("image;label", "{file};"), "gives no image a label"),
        (("image;cat;dog", "{file};1;{odd}"), "Line 3 .* marks both cat and dog"),
        (("image;label", "other{file};{label}"), "No column"),
        (("image;label", "{file};{label}", "\n", "cp1252"), "Save it as UTF-8"),
    ],
)
def test_a_doubtful_table_is_refused(form, message):
    with pytest.raises(InputError, match=message):
        loaded(labels=table(*form))


@pytest.mark.parametrize("second", [None, "test_images", "part2"])
def test_folders_are_not_taken_for_classes_when_a_table_has_the_labels(second):
    table("image;label", "{file};{label}")
    if second:
        write_photos(f"set/{second}")
    with pytest.raises(InputError, match=r"labels\.csv"):
        loaded()
