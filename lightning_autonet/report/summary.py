"""A test's scores, in a few lines for the console."""

import re
from typing import NamedTuple

from lightning_autonet.core.console import counted, first_few
from lightning_autonet.core.method import Results

RECALLS_LISTED = 12
RECALL = "test/recall/"
FURTHER_LOADER = re.compile(r"/dataloader_idx_\d+$")


class FewShotScore(NamedTuple):
    setting: str  # such as 5way1shot
    ways: int
    shots: int
    accuracy: float
    low: float
    high: float
    pixels: float | None  # the accuracy of the nearest example by raw pixels


def percent(share: float, digits: int = 1) -> str:
    """Format a share as a percentage, which never rounds to 100% or 0% unless it is exactly that."""
    least = 10.0 ** -(digits + 2)
    return f"{min(max(share, least), 1 - least) if 1e-9 < share < 1 - 1e-9 else share:.{digits}%}"


def recalls_in(results: Results) -> dict[str, float]:
    named = {name: value for name, value in results.items() if not FURTHER_LOADER.search(name)}
    return {name.removeprefix(RECALL): value for name, value in named.items() if name.startswith(RECALL)}


def few_shot_scores(results: Results) -> list[FewShotScore]:
    settings = filter(None, (re.fullmatch(r"test/accuracy/((\d+)way(\d+)shot)", name) for name in results))
    return [
        FewShotScore(
            setting=match[1],
            ways=int(match[2]),
            shots=int(match[3]),
            accuracy=results[match[0]],
            low=results[f"test/accuracy_low/{match[1]}"],
            high=results[f"test/accuracy_high/{match[1]}"],
            pixels=results.get(f"test/pixel_accuracy/{match[1]}"),
        )
        for match in settings
    ]


def describe_scores(results: Results) -> list[str]:
    """The test's scores; or, where there was no test, whichever scores there are."""
    few_shot = few_shot_scores(results)
    lines = _few_shot(few_shot, results) if few_shot else _classification(results)
    if "test/perplexity" in results:
        unknown = results.get("test/unknown_share")
        words = "" if unknown is None else f" ({percent(unknown)} of the test's words are unknown to the model)"
        lines.append(f"test/perplexity: {results['test/perplexity']:.1f}{words}")
    further = [name for name in results if re.fullmatch(r"test/(accuracy|perplexity)/dataloader_idx_[1-9]\d*", name)]
    if lines:
        return lines + [_plain(name, results[name]) for name in further]
    if own := [name for name in results if name.startswith(("test", "search/test"))]:
        return [_plain(name, results[name]) for name in own]
    validated = [name for name in results if name.startswith(("val/", "search/"))]
    is_of_a_run = not validated or "seconds" in results or "parameters" in results
    return ["There was no test data."] * is_of_a_run + [_plain(name, results[name]) for name in validated]


def shown(name: str, value: object) -> str:
    """Any result, in the form that suits its name."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return "n/a" if value is None else str(value)
    if isinstance(value, int):
        return f"{value:,}"
    is_share = re.search(r"accuracy|top5|recall/|_share|/ece", name) and 0 <= value <= 1
    return percent(value, 2) if is_share else f"{value:,.1f}" if abs(value) >= 100 else f"{value:.4g}"


def _plain(name: str, value: object) -> str:
    return f"{name}: {shown(name, value)}"


def _classification(results: Results) -> list[str]:
    if "test/accuracy" not in results:
        return []
    line = f"test/accuracy: {percent(results['test/accuracy'], 2)}"
    if "test/accuracy_low" in results:
        line += f" (95% interval {percent(results['test/accuracy_low'])} to {percent(results['test/accuracy_high'])})"
    if "test/count" in results:
        line += f" on {counted(round(results['test/count']), 'image')}"
    if "test/effective_count" in results:
        line += f", worth {results['test/effective_count']:,.0f} independent ones since copies and groups go together"
    if "test/balanced_accuracy" not in results or "test/majority_accuracy" not in results:
        return [line]

    majority, recalls = results["test/majority_accuracy"], recalls_in(results)
    lines = [
        line,
        f"balanced accuracy: {percent(results['test/balanced_accuracy'], 2)} (the mean of the classes' recalls)",
        f"majority baseline: {percent(majority, 2)} (always naming the commonest class)",
    ]
    if len(recalls) > 1 and results["test/accuracy_low"] <= majority:
        lines[-1] += ", which the model does not measurably beat"
    worst = sorted(recalls, key=recalls.__getitem__)
    listed = recalls if len(recalls) <= RECALLS_LISTED else worst[:5]
    scores = ", ".join(f"{name} {percent(recalls[name], 0)}" for name in listed)
    lines.append(f"recall: {scores}" if listed is recalls else f"lowest recalls of {len(recalls):,} classes: {scores}")
    if never := [name for name in worst if recalls[name] == 0]:
        lines.append(f"never found: {first_few(never)}")
    if "test/ece" in results:
        lines.append(f"calibration error: {percent(results['test/ece'])} (between its confidence and its accuracy)")
    return lines


def _few_shot(scores: list[FewShotScore], results: Results) -> list[str]:
    lines = [
        f"test/accuracy/{score.setting}: {percent(score.accuracy, 2)} (95% interval {percent(score.low)} to "
        f"{percent(score.high)}; {'' if score.pixels is None else f'raw pixels: {percent(score.pixels, 2)}; '}"
        f"chance: {percent(1 / score.ways, 0)})"
        for score in scores
    ]
    if "test/classes" in results:
        examples = counted(results["test/count"], "example" if scores[0].pixels is None else "image")
        episodes, classes = counted(results["test/episodes"], "episode"), counted(results["test/classes"], "class")
        lines.append(f"test data: {episodes} from {classes} with {examples}; the interval allows for so few classes")
    return lines
