import torch

from lightning_autonet import EpisodicDataModule, MatchingNetwork
from lightning_autonet.data.episodes.blanks import CONTEXT, treebank_blanks
from tests.helpers import trainer, write_treebank


def test_blanks_are_the_words_around_each_splits_own_words():
    blanks, vocabulary = treebank_blanks(write_treebank(), seed=0)
    assert sum(len(pool.names) for pool in blanks.values()) == len({*vocabulary} - {"<eos>", "<unk>"})
    assert {name for pool in blanks.values() for name in pool.names} == {*vocabulary} - {"<eos>", "<unk>"}
    for split, file in (("train", "train"), ("val", "valid"), ("test", "test")):
        pool, expected = blanks[split], []
        for line in dict.fromkeys((write_treebank() / f"ptb.{file}.txt").read_text().splitlines()):
            words = ["<eos>"] * CONTEXT + line.split() + ["<eos>"] * CONTEXT
            for word in set(words) & set(pool.names):
                at = words.index(word)
                expected.append((word, *words[at - CONTEXT : at], *words[at + 1 : at + 1 + CONTEXT]))
        shown = zip(pool.labels, pool.contexts, strict=True)
        assert sorted((pool.names[y], *(vocabulary[token] for token in x)) for y, x in shown) == sorted(expected)


def test_the_language_task_trains_and_its_checkpoint_loads():
    data = EpisodicDataModule("ptb", write_treebank(), n_query=1, train_way=20, test_episodes=300)
    model, fitted = MatchingNetwork("words"), trainer()
    fitted.fit(model, data)
    assert fitted.test(model, data, verbose=False)[0]["test/accuracy"] > 0.5
    fitted.save_checkpoint("words.ckpt")
    episode = list(next(iter(data.test_dataloader())))[:3]
    assert torch.equal(MatchingNetwork.load_from_checkpoint("words.ckpt").eval()(*episode), model.eval()(*episode))


def test_the_real_treebank_holds_out_a_thousand_words(treebank):
    blanks, vocabulary = treebank_blanks(treebank, seed=0)
    assert (len(vocabulary), len(blanks["test"].names)) == (10_000, 1000)
    assert blanks["test"].with_at_least(4).labels.bincount().min() == 4
