import unicodedata
from pathlib import Path
from random import Random

import pytest
import torch

from lightning_autonet import InputError, TextDataModule
from lightning_autonet.data.sources.text import tokenize
from tests.helpers import write_text


def test_words_of_any_script():
    assert tokenize("Cafe\u0301, ΟΔΟΣ!\n\n हिन्दी 猫が") == [
        "café",
        ",",
        "οδος",
        "!",
        "<eos>",
        "हिन्दी",
        "猫",
        "が",
        "<eos>",
    ]


def test_evaluation_predicts_every_token_once_from_the_one_before():
    data = TextDataModule(root=write_text(lines=500), batch_size=4, window=3)
    inputs, targets, continues = zip(*data.test_dataloader(), strict=True)
    inputs, targets, tokens = torch.cat(inputs, 1).flatten(), torch.cat(targets, 1).flatten(), data.splits["test"]
    assert torch.equal(targets[targets >= 0], tokens[1:])
    assert torch.equal(inputs[targets >= 0], tokens[:-1])
    assert continues == (False, True, True, True)


def test_training_rows_continue_from_batch_to_batch():
    first, second, *_ = TextDataModule(root=write_text(), batch_size=4, window=5).train_dataloader()
    assert torch.equal(first[1], torch.cat([first[0], second[0]], 1)[:, 1:6])


def test_named_files_are_splits_and_the_vocabulary_is_the_training_texts():
    Path("corpus").mkdir()
    write_text("corpus/wiki.train.tokens")
    Path("corpus/valid.txt").write_text("the cats zebra")
    data = TextDataModule(root="corpus", batch_size=2)
    assert "zebra" not in data.spec.names
    assert [data.spec.names[token] for token in data.splits["val"]] == ["<eos>", "the", "cats", "<unk>", "<eos>"]
    assert len(data.splits["train"]) + len(data.splits["test"]) == 150 * 7 + 2


def test_a_file_from_windows_reads_the_same():
    Path("windows.txt").write_bytes(write_text().read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    plain, windows = (TextDataModule(root=root, batch_size=2) for root in ("book.txt", "windows.txt"))
    assert plain.spec == windows.spec
    torch.testing.assert_close(plain.splits, windows.splits)


def test_bad_text_is_named():
    Path("latin.txt").write_bytes("café".encode("latin-1"))
    for root, message in [
        (write_text(lines=3), "one batch needs"),
        ("latin.txt", "Save it as UTF-8"),
        ("none", "Cannot read"),
    ]:
        with pytest.raises(InputError, match=message):
            TextDataModule(root=root).setup()


@pytest.mark.parametrize("word", ["כָּתַב", "كَتَبَ", "தமிழ்", "မြန်မာ", "ភាសា", "می\u200cشود"])
def test_combining_marks_stay_in_their_word(word):
    assert tokenize(f"a {word} b") == ["a", unicodedata.normalize("NFKC", word), "b", "<eos>"]


def test_the_share_of_unknown_words_is_reported(capsys):
    Path("corpus").mkdir()
    write_text("corpus/train.txt")
    Path("corpus/test.txt").write_text("the cats saw zebras")
    data = TextDataModule(root="corpus", batch_size=2)
    data.setup()
    assert data.test_facts() == {"test/unknown_share": 0.25}
    assert "test 5 (25.0% unknown)" in capsys.readouterr().out


def test_a_text_of_mostly_unknown_words_is_refused():
    random = Random(0)
    lines = ("".join(random.choices(["ฉัน", "กิน", "ข้าว", "แมว", "น้ำ", "บ้าน"], k=9)) + " ." for _ in range(900))
    Path("thai.txt").write_text("\n".join(lines), encoding="utf-8")
    with pytest.raises(InputError, match=r"100% of the .* not in the vocabulary.*spaces between the words"):
        TextDataModule(root="thai.txt", batch_size=2).setup()


def test_a_root_may_start_with_a_tilde(monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    assert "cats" in TextDataModule(root=f"~/{write_text()}", batch_size=2).spec.names
