"""The forecast of a support set, by name and in words."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lightning_autonet.core.console import counted, first_few
from lightning_autonet.matching.forecast import Forecast
from lightning_autonet.report.classes import CONFUSIONS_LISTED, WORST_CLASSES, Confusion
from lightning_autonet.report.summary import percent

SUSPECTS_LISTED = 10
FEW_EXAMPLES = 4  # with fewer in a class, holding one out lowers the estimate noticeably
CANNOT_KNOW = (
    "With one example of each class, none can be held out. So the accuracy, each class's recall and any wrong labels "
    "cannot be known, and probabilities are not calibrated on your images. Add a second example of each class, or "
    "better five."
)


@dataclass(frozen=True)
class Suspect:
    path: str
    label: str
    looks_like: str
    probability: float


@dataclass(frozen=True)
class Estimate:
    """What ``estimate`` returns. ``accuracy`` and its 95% interval are None if no class has two examples."""

    accuracy: float | None
    accuracy_low: float | None
    accuracy_high: float | None
    examples: dict[str, int]  # of each class, without copies
    recalls: dict[str, float] = field(default_factory=dict)  # of those that have two or more
    confusions: list[Confusion] = field(default_factory=list)
    suspects: list[Suspect] = field(default_factory=list)
    images_per_second: float | None = None
    is_finetuned: bool = False

    @classmethod
    def of(
        cls,
        names: Sequence[str],
        paths: Sequence[str],
        forecast: Forecast | None,
        speed: float | None = None,
        is_finetuned: bool = False,
    ) -> "Estimate":
        if forecast is None:
            return cls(None, None, None, dict.fromkeys(names, 1), images_per_second=speed)
        counts, hits, guesses = forecast.counts.tolist(), forecast.hits.tolist(), forecast.guesses.tolist()
        labels, rows = forecast.labels.tolist(), forecast.examples.tolist()
        pairs = Counter(sorted(pair for pair in zip(labels, guesses, strict=True) if pair[0] != pair[1]))
        return cls(
            forecast.accuracy,
            *forecast.interval,
            {name: max(1, count) for name, count in zip(names, counts, strict=True)},
            {name: hit / count for name, hit, count in zip(names, hits, counts, strict=True) if count},
            [Confusion(names[truth], names[guess], n, counts[truth]) for (truth, guess), n in pairs.most_common()],
            [
                Suspect(paths[rows[n]], names[labels[n]], names[guesses[n]], float(forecast.probabilities[n].max()))
                for n in forecast.suspects.tolist()
            ],
            speed,
            is_finetuned,
        )

    @property
    def figure(self) -> str:
        if self.accuracy is None or self.accuracy_low is None or self.accuracy_high is None:
            return "unknown"
        low, high = percent(self.accuracy_low, 0), percent(self.accuracy_high, 0)
        return f"{percent(self.accuracy, 0)} (95% interval {low} to {high})"

    @property
    def caveats(self) -> list[str]:
        if self.accuracy is None:
            return [CANNOT_KNOW]
        lines = []
        if singles := [name for name in self.examples if name not in self.recalls]:
            lines.append(f"The figure leaves out the classes that have one example: {first_few(singles)}.")
        if min(self.examples[name] for name in self.recalls) < FEW_EXAMPLES:
            lines.append("Each example was labelled without its own help, so with this few the figure tends to be low.")
        if self.is_finetuned:
            lines.append("The network was fine-tuned on these very examples, so the figure is too high.")
        return lines

    def __str__(self) -> str:
        size = f"{counted(len(self.examples), 'class')}, {counted(sum(self.examples.values()), 'example')}"
        lines = [f"expected accuracy: {self.figure}, on {size}", *self.caveats]
        if self.recalls:
            lines.append("That is for new images like the examples, with each class equally common.")
        recalls = sorted(self.recalls.items(), key=lambda item: item[1])
        rows = [f"{percent(recall, 0):>4} of {self.examples[name]:<4} {name}" for name, recall in recalls]
        lines += _section("recall, the worst first", rows, WORST_CLASSES)
        rows = [f"{pair.truth} taken for {pair.label}: {pair.count} of {pair.out_of}" for pair in self.confusions]
        lines += _section("confused", rows, CONFUSIONS_LISTED)
        rows = [f"{s.path}: {s.label}, but like {s.looks_like} ({percent(s.probability, 0)})" for s in self.suspects]
        lines += _section("possibly mislabelled, or just unusual", rows, SUSPECTS_LISTED)
        return "\n".join(lines + _section("speed", [self.speed] if self.images_per_second else [], 1))

    @property
    def speed(self) -> str:
        return f"{self.images_per_second or 0:,.1f} images a second"


def comparison(estimates: Mapping[str, Estimate]) -> list[str]:
    """Return lines that rank the backbones, best first, followed by the best one's estimate in full."""
    ranked = sorted(estimates.items(), key=lambda item: -(item[1].accuracy or 0))
    (name, best), width = ranked[0], max(map(len, estimates))
    if len(ranked) == 1:
        return [str(best)]
    lines = [f"{own:<{width}}  {estimate.figure:<32}  {estimate.speed}" for own, estimate in ranked]
    if best.accuracy_low is None:
        return [*lines, CANNOT_KNOW]
    if close := [own for own, estimate in ranked[1:] if (estimate.accuracy or 0) >= best.accuracy_low]:
        lines.append(f"Within the best one's interval, so perhaps as good: {first_few(close)}")
    return [*lines, "", f"With {name}:", str(best)]


def _section(title: str, rows: list[str], most: int) -> list[str]:
    more = [f"and {len(rows) - most:,} more"] * (len(rows) > most)
    return [f"{title}:", *(f"  {row}" for row in rows[:most] + more)] if rows else []
