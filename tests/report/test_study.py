from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from lightning_autonet.core.method import Trial
from lightning_autonet.report.study import (
    plot_study,
    seeds_to_resolve,
    summarize_arms,
    table,
    verdict,
    write_study_page,
)

METRIC = "test/accuracy"


def trials_of(scores):
    return [
        Trial(arm, {"seed_everything": seed}, results={METRIC: score, "parameters": 1200})
        for arm in scores
        for seed, score in enumerate(scores[arm])
    ]


@pytest.mark.parametrize(
    ("ours", "mode", "words"),
    [
        ([0.9, 0.91, 0.92], "max", "The search beat random"),
        ([0.9, 0.91, 0.92], "min", "The search lost to random"),
        ([0.79, 0.85, 0.82], "max", "did not measurably beat random: ahead by 1.00%"),
        ([0.99], "max", "one run cannot show"),
        ([0.805, 0.816, 0.825], "max", "The search beat random"),  # only because the seeds are paired
    ],
)
def test_the_verdict_claims_a_win_only_beyond_chance(ours, mode, words):
    assert words in verdict(trials_of({"enas": ours, "random": [0.8, 0.81, 0.82]}), "enas", "random", METRIC, mode)


def test_the_seeds_asked_for_find_such_a_lead_four_times_in_five():
    leads = [0.02, -0.01, 0.02]
    drawn = np.random.default_rng(0).normal(np.mean(leads), np.std(leads, ddof=1), (4000, seeds_to_resolve(leads)))
    assert np.mean(stats.ttest_1samp(drawn, 0, axis=1).pvalue < 0.05) == pytest.approx(0.81, abs=0.03)
    assert seeds_to_resolve([0.01, -0.01]) is None


def test_the_page_has_the_verdict_and_the_table_once():
    trials = trials_of({"<b>$": [0.5], "random": [0.8, 0.82]})
    arms = summarize_arms(trials, METRIC)
    write_study_page(Path("page.html"), arms, METRIC, [table(arms, METRIC), "It lost."], plot_study(trials, METRIC))
    page = Path("page.html").read_text("utf-8")
    assert [page.count(text) for text in ("<p>It lost.</p>", "81.00% ± 1.41%", "&lt;b&gt;$", "<b>")] == [1, 1, 1, 0]
