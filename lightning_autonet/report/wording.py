"""The report's plain words: how good the model is, and how far that can be believed."""

from typing import NamedTuple

from lightning import LightningDataModule

from lightning_autonet.core.console import counted, first_few
from lightning_autonet.core.method import Results
from lightning_autonet.core.module import AutonetModule
from lightning_autonet.data.image_base import ImageDataModuleBase
from lightning_autonet.report.classes import ClassAnalysis
from lightning_autonet.report.evaluation import Predictions
from lightning_autonet.report.summary import describe_scores, few_shot_scores, percent

WIDE_INTERVAL = 0.2
NOTABLE_GAP = 0.05
MANY_UNKNOWN_WORDS = 0.1
RETRAIN = "For a result, retrain the derived architecture from fresh weights, as the run command does."


class Answer(NamedTuple):
    headline: str
    details: list[str]
    warnings: list[str]


def answer(results: Results, model: AutonetModule, analysis: ClassAnalysis | None) -> Answer:
    if few_shot_scores(results):
        return _few_shot(results)
    if analysis is not None and {"test/majority_accuracy", "test/accuracy_low"} <= results.keys():
        return _classifier(results, analysis)
    if "test/perplexity" in results:
        return _text(results, model.spec.num_classes)
    if any(name.startswith("search/test") for name in results):
        return Answer("These scores use the search's shared weights, and only rank candidates.", [RETRAIN], [])
    headline, *details = describe_scores(results)
    return Answer(headline, details, [])


def _classifier(results: Results, analysis: ClassAnalysis) -> Answer:
    accuracy, low, high = (results[f"test/accuracy{end}"] for end in ("", "_low", "_high"))
    majority, balanced = results["test/majority_accuracy"], results["test/balanced_accuracy"]
    classes = analysis.worst_first
    count, hits = sum(own.count for own in classes), sum(own.hits for own in classes)
    headline = f"The model labels {hits:,} of {counted(count, 'test image')} rightly: {percent(accuracy)}."
    details = [f"On more images like these, expect {percent(low)} to {percent(high)} (the 95% interval)."]
    warnings = []
    if "test/effective_count" in results:
        details[0] += (
            " Copies, and the images of one group, tend to be right or wrong together, so the test counts as "
            f"{results['test/effective_count']:,.0f} independent images."
        )
    if len(classes) > 1:
        commonest = max(classes, key=lambda own: own.count).name
        details.append(
            f"Always answering “{commonest}” would score {percent(majority)}. With every class counted alike, the "
            f"model scores {percent(balanced)} (its balanced accuracy), where guessing scores "
            f"{percent(1 / len(classes))}."
        )
        if low <= majority:
            warnings.append(f"Its accuracy is not measurably better than always answering “{commonest}”.")
    if analysis.confusions:
        worst, pair = classes[0], analysis.confusions[0]
        details.append(
            f"It does worst on “{worst.name}”, of which it finds {worst.hits:,} in {worst.count:,}. Its commonest "
            f"mistake is to take “{pair.truth}” for “{pair.label}” ({counted(pair.count, 'image')})."
        )
    if never := [f"“{own.name}”" for own in classes if not own.hits]:
        warnings.insert(0, f"It finds no test image of {counted(len(never), 'class')}: {first_few(never)}.")
    elif accuracy - balanced > NOTABLE_GAP:
        warnings.append("It does worse on the rare classes, which plain accuracy hides. Judge it by balanced accuracy.")
    if absent := [f"“{own.name}”" for own in analysis.classes if not own.count]:
        warnings.append(f"The test has no images of {first_few(absent)}, so the scores do not cover all classes.")
    if analysis.unanswered:
        warnings.insert(0, f"The model is broken: it gives NaN for {counted(analysis.unanswered, 'image')}.")
    if high - low > WIDE_INTERVAL:
        warnings.append("The test is too small to give a precise score. More, and more varied, images would narrow it.")
    return Answer(headline, details, warnings)


def _few_shot(results: Results) -> Answer:
    main, *others = few_shot_scores(results)
    headline = (
        f"Given {counted(main.shots, 'example')} of each of {main.ways} new classes, the model picks the right class "
        f"{percent(main.accuracy)} of the time."
    )
    scope = "On other classes of the same kind" if "test/classes" in results else "On more episodes like these"
    details = [f"{scope}, expect {percent(main.low)} to {percent(main.high)} (the 95% interval)."]
    details.append(f"Guessing scores {percent(1 / main.ways)}.")
    warnings = ["It is not measurably better than guessing."] if main.low <= 1 / main.ways else []
    if main.pixels is not None:
        details[-1] += f" Taking the nearest example by raw pixels, with no training, scores {percent(main.pixels)}."
        if main.accuracy <= main.pixels:
            warnings.append("It does no better than comparing raw pixels.")
    details += [
        f"With {counted(other.shots, 'example')} of each of {other.ways} classes it scores {percent(other.accuracy)} "
        f"({percent(other.low)} to {percent(other.high)})."
        for other in others
    ]
    if "test/classes" in results:
        examples = counted(results["test/count"], "example" if main.pixels is None else "image")
        details.append(
            f"The {counted(results['test/episodes'], 'episode')} all draw on the same {results['test/classes']:,} "
            f"classes and {examples}. The interval allows for that, so more episodes would hardly narrow it."
        )
        if main.high - main.low > WIDE_INTERVAL:
            warnings.append("The test has too few classes to give a precise score. More classes would narrow it.")
    return Answer(headline, details, warnings)


def _text(results: Results, vocabulary: int) -> Answer:
    perplexity, unknown = results["test/perplexity"], results.get("test/unknown_share")
    details = [
        f"The model is as unsure of each next word as if it chose among {perplexity:,.0f} equally likely ones. Lower "
        f"is better, and guessing evenly among its {vocabulary:,} words would score {vocabulary:,}.",
        "Perplexities can be compared only on the same text with the same vocabulary.",
    ]
    warnings = ["It is no better than guessing."] if perplexity >= vocabulary else []
    if unknown is not None:
        share = f"{percent(unknown)} of the test's words are not in the vocabulary."
        effect = " They all count as one word, which is easy to predict and so flatters the score." if unknown else ""
        (warnings if unknown > MANY_UNKNOWN_WORDS else details).append(share + effect)
    return Answer(f"The perplexity on the test text is {perplexity:,.1f}.", details, warnings)


def on_calibration(predictions: Predictions, results: Results) -> str:
    stated, actual = float(predictions.confidence.mean()), float(predictions.is_right.mean())
    text = f"On average the model gives its answer a probability of {percent(stated)}, and is right {percent(actual)}"
    text += " of the time."
    low, high = results.get("test/accuracy_low", 0), results.get("test/accuracy_high", 1)
    if abs(stated - actual) > NOTABLE_GAP and not low <= stated <= high:
        text += f" So it is {'more' if stated > actual else 'less'} sure than it should be."
    if "test/ece" in results:
        text += f" The calibration error, which is the mean gap between the two, is {percent(results['test/ece'])}."
    return text


def on_the_data(data: LightningDataModule, model: AutonetModule) -> list[str]:
    if not isinstance(data, ImageDataModuleBase) or not len(listing := data.listing):
        own = not hasattr(data, "prepare_for")
        return ["The data comes from your own loaders, so nothing checked that the test is apart from training."] * own
    words = {"train": "for training", "val": "for validation", "test": "for the test"}
    sizes = [f"{data.describe_size(split)} {use}" for split, use in words.items() if len(data.rows.get(split, ()))]
    source = f"{data.source.name} has {counted(len(listing), 'image')} in {counted(len(listing.names), 'class')}"
    notes = [f"{source}: {', '.join(sizes)}."]
    if model.spec.split is None and model.trained:
        notes.append("The model has no record of its training images, so none could be kept out of the test.")
    remarks = [remark.removeprefix("note: ") for remark in data.remarks()]
    return notes + [f"{note[0].upper()}{note[1:]}." for note in (*remarks, *(f"left out: {n}" for n in data.notes))]
