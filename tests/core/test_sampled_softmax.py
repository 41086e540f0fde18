import pytest
import torch

import lightning_autonet as autonet
from lightning_autonet.core.tasks import IGNORED, LanguageModelling, sample_words
from tests.helpers import QUICK_SEARCH, random_architecture, trainer, write_treebank


def test_the_sampled_denominator_is_right_on_average():
    torch.manual_seed(0)
    scores, targets, totals = torch.randn(200).exp(), torch.tensor([7, 7, 150, IGNORED, 3]), []
    for _ in range(2000):
        words, log_weights, places = sample_words(targets, 40, 200)
        assert len(words.unique()) == 40
        assert words[places[[0, 1, 2, 4]]].tolist() == [7, 7, 150, 3]
        assert places[3] == IGNORED
        assert not log_weights[places[[0, 1, 2, 4]]].any()
        totals.append((scores[words] * log_weights.exp()).sum())
    assert torch.stack(totals).mean().item() == pytest.approx(scores.sum().item(), rel=0.02)


@pytest.mark.parametrize(("sampled", "tolerance"), [(150, 0.02), (300, 0)])
def test_the_loss_is_near_the_full_one_and_equal_for_a_small_vocabulary(sampled, tolerance):
    torch.manual_seed(0)
    spec = autonet.DataSpec(300, text=True, class_counts=tuple(range(300)))
    network = random_architecture(autonet.RecurrentSpace(2, 8, output_bias=True)).network(spec).eval()
    batch, task = tuple(torch.randint(300, (2, 4, 5))), LanguageModelling(sampled)
    task.prepare(spec, "cpu")
    assert task.loss(network, batch).item() == pytest.approx(LanguageModelling().loss(network, batch).item(), tolerance)


def test_a_search_and_its_retraining_learn_with_it_and_end_on_every_word():
    torch.manual_seed(0)
    space = autonet.RecurrentSpace(2, 32, 0, 0, 0, 0, output_bias=True, sampled_words=20)
    data = autonet.TextDataModule(root=write_treebank(), batch_size=16, window=5)
    search = autonet.ENASSearch(space, **QUICK_SEARCH)
    trainer(limit_train_batches=20).fit(search, data)
    model, widths, fitting = autonet.ENASRetrain(search.derive(), lr=0.03), [], trainer(max_epochs=6)
    model.register_forward_hook(lambda module, _, output: widths.extend([output[0].shape[2]] * module.training))
    fitting.fit(model, data)
    assert (widths[0], widths[-1]) == (16 * 5 + 20, data.vocab_size)
    assert fitting.callback_metrics["val/perplexity"] < data.vocab_size / 4
