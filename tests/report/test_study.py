from pathlib import Path

import pytest

from lightning_autonet.core.method import Trial
from lightning_autonet.report.study import plot_study, summarize_arms, table, verdict, write_study_page

METRIC = "test/accuracy"


def trials_of(scores):
    return [Trial(arm, {}, results={METRIC: score, "parameters": 1200}) for arm in scores for score in scores[arm]]


@pytest.mark.parametrize(
    ("ours", "mode", "words"),
    [
        ([0.9, 0.91, 0.92], "max", "The search beat random"),
        ([0.9, 0.91, 0.92], "min", "The search lost to random"),
        ([0.79, 0.85, 0.82], "max", "did not measurably beat random: ahead by 1.00%"),
        ([0.99], "max", "one run cannot show"),
    ],
)
def test_the_verdict_claims_a_win_only_beyond_chance(ours, mode, words):
    assert words in verdict(trials_of({"enas": ours, "random": [0.8, 0.81, 0.82]}), "enas", "random", METRIC, mode)


def test_the_page_has_the_verdict_and_the_table_once():
    trials = trials_of({"<b>$": [0.5], "random": [0.8, 0.82]})
    arms = summarize_arms(trials, METRIC)
    write_study_page(Path("page.html"), arms, METRIC, [table(arms, METRIC), "It lost."], plot_study(trials, METRIC))
    page = Path("page.html").read_text("utf-8")
    assert [page.count(text) for text in ("<p>It lost.</p>", "81.00% ± 1.41%", "&lt;b&gt;$", "<b>")] == [1, 1, 1, 0]
