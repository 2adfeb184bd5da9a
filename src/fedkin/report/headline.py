"""What a reader needs first: how good the model is, and what joining gave over staying out."""

import math
from dataclasses import dataclass
from typing import Literal

from fedkin.core.state import Values
from fedkin.core.text import printable, some
from fedkin.errors import InputError, suggest
from fedkin.metrics.base import LOWER_IS_BETTER, Figure, Metrics, Reading, Yardstick, Z, written
from fedkin.report.text import short
from fedkin.tasks import TASKS

Verdict = Literal["better", "worse", "unclear", "too few", "unknown"]
VERDICTS: dict[Verdict, str] = {
    "better": "Joining was better than staying out",
    "worse": "Joining was worse than staying out",
    "unclear": "Joining made no clear difference",
    "too few": "It is too early to tell what joining gave",
    "unknown": "Joining was not compared with staying out",
}
WITH_NOISE = (
    Figure("accuracy", "an accuracy"),
    Figure("rmse", "a typical error", ".3g"),
    Figure("log_loss", "a log loss", ".3f"),
)
MOST_NAMED = 3
MANY_SITES = 10
"""Among this many, a site may well stand out by chance."""
TOO_FEW = "Too few examples were scored to say how good the model is"
HARDER = "New labels are scored too, and suggested ones are harder than most."


@dataclass(frozen=True)
class Standing:
    """One score of a site, or of all sites together, beside that of staying out.

    Intervals are at 95%. A field is None where it was not measured, and an interval also where
    too little was scored to trust it.
    """

    yardstick: Yardstick
    reading: Reading | None = None
    score: float | None = None
    interval: list[float] | None = None
    staying_out: float | None = None
    gain_interval: list[float] | None = None

    @classmethod
    def of(cls, metrics: Metrics, scores: Values, yardstick: Yardstick) -> "Standing":
        if not scores["test"]:
            return cls(yardstick)
        name, prefix = yardstick.figure.name, yardstick.prefix
        reading, staying_out = metrics.reading(scores, yardstick), scores.get(f"{prefix}isolated")
        interval = scores.get(f"{name}_interval")
        gain = scores.get(f"isolated_{prefix}gain_interval")
        if not gain and staying_out is not None and staying_out == scores.get(f"{prefix}alone"):
            gain = scores.get(f"{prefix}gain_interval")
        if reading.too_few:
            interval = gain = None
        return cls(yardstick, reading, scores[name], interval, staying_out, gain)

    @property
    def gain(self) -> float | None:
        """The score less that of staying out. For an error, a negative one is good."""
        if self.score is None or self.staying_out is None:
            return None
        return self.score - self.staying_out

    @property
    def verdict(self) -> Verdict:
        if self.gain is not None and self.reading and self.reading.too_few:
            return "too few"
        if not self.gain_interval:
            return "unknown"
        return self._side(self.gain_interval, 0)

    @property
    def against_guessing(self) -> Verdict:
        guess = self.reading and self.reading.guess
        return self._side(self.interval, guess) if self.interval and guess else "unknown"

    @property
    def is_guessing(self) -> bool:
        """Whether enough was scored, and the score itself is no better than a guess's."""
        guess = self.reading and self.reading.guess
        if not (self.interval and guess) or self.score is None:
            return False
        return self._side([self.score, self.score], guess) != "better"

    @property
    def is_an_error(self) -> bool:
        return self.yardstick.figure.name in LOWER_IS_BETTER

    def number(self, value: float | None, sign: str = "") -> str | None:
        """Writes a value as the score is written, without its unit."""
        return None if value is None else written(value, self.yardstick.figure, sign, self.score)

    def amount(self, value: float | None) -> str:
        return f"{self.number(value)}{self.yardstick.unit}"

    def difference(self, value: float | None) -> str:
        return f"{self.number(value, '+')}{' points' if self.yardstick.unit else ''}"

    def between(self, interval: list[float] | None, sign: str = "") -> str | None:
        return " to ".join(self.end(each, sign) for each in interval) if interval else None

    def end(self, value: float, sign: str = "") -> str:
        """Writes an interval's end, so that rounding does not hide which side of 0 it is on."""
        text = self.number(value, sign)
        return f"{value:{sign}.1g}" if value and text == self.number(0, sign) else str(text)

    def _side(self, interval: list[float], mark: float) -> Verdict:
        low, high = interval
        if low <= mark <= high:
            return "unclear"
        return "better" if (low > mark) != self.is_an_error else "worse"


@dataclass(frozen=True)
class Headline:
    """The top of the report. The sentences hold users' names, so a page must escape them."""

    title: str
    """How good the model is. Like ``joining_title``, it has no full stop."""
    quality: str
    """Sentences on how sure that is, and what it is set against."""
    joining_title: str = ""
    """What joining gave over staying out. It is empty where there is no score."""
    joining: str = ""
    change: str = ""
    """For a child run, the change since its parent."""
    standing: Standing | None = None
    """The numbers behind the sentences."""
    before: float | None = None
    """The same score in the parent run."""

    def paragraphs(self) -> list[str]:
        answers = (self.title, self.quality), (self.joining_title, self.joining)
        told = [f"{title}.\n{more}".strip() for title, more in answers if title]
        return [*told, self.change] if self.change else told


def headline(results: Values, site: str | None = None) -> Headline:
    """Returns the top of a run's report, given its results.json: for one site, or for all."""
    if "personalize" not in results:
        return _of_an_encoder(results.get("pretrain", {}))
    metrics = metrics_in(results["data"])
    section, parent = scores_in(results), results.get("parent", {})
    scores = section
    if site is not None:
        if site not in section["sites"]:
            near = suggest(site, list(section["sites"])[:100])
            raise InputError(f"There is no site named '{site}'. {near}")
        scores, parent = _only(section, site), _only(parent, site)
    own = Standing.of(metrics, scores, metrics.yardstick(scores))
    if not own.reading:
        return _without_scores(scores)
    title, quality = judged(own, scores["test"])
    if own.score is None:
        return Headline(title, _joined(quality), standing=own)
    joining_title, joining = _joining(own, scores, section["method"])
    if len(scores["sites"]) > 1:  # a total can hide a site that lost, or has learnt nothing
        each = {n: Standing.of(metrics, s, own.yardstick) for n, s in scores["sites"].items()}
        quality += _guessing_sites(each) if own.against_guessing == "better" else []
        joining += _clear_sites(each)
    before = parent.get(own.yardstick.figure.name)
    change = [] if before is None else _change(own, before, parent["sites"], scores["sites"])
    return Headline(
        title, _joined(quality), joining_title, _joined(joining), _joined(change), own, before
    )


def metrics_in(data: Values) -> Metrics:
    """Returns a run's metrics, given the section "data" of its results."""
    return TASKS[data.get("task", "classes")].metrics(data["classes"])


def scores_in(results: Values) -> Values:
    """Returns the section "personalize", with the counts of all sites together."""
    section = results["personalize"]
    sites = section["sites"].values()
    return {count: sum(site[count] for site in sites) for count in ("train", "test")} | section


def judged(own: Standing, tested: int) -> tuple[str, list[str]]:
    """Returns `Headline.title` and the sentences of `Headline.quality`. It needs a reading."""
    assert own.reading
    claim, guess, too_few, remarks = own.reading
    if own.score is None:
        return printable(claim), [*remarks]
    if too_few:
        said = f"{claim}. But that is on only {too_few}, and could be far off."
        return TOO_FEW, [said]
    against = {"unclear": "not clearly better than", "worse": "worse than"}
    if relation := against.get(own.against_guessing):
        claim += f". That is {relation} guessing"
    said = f"Its {own.yardstick.name} is {own.amount(own.score)}"
    said += f", on {tested:,} examples that were held out of its training."
    if own.interval:
        low, high = map(own.amount, own.interval)
        said += f" The true figure is probably between {low} and {high}."
    if guess is not None:
        said += f" {own.yardstick.guessing} gives {own.amount(guess)}."
    return claim, [said, *remarks]


def _joining(own: Standing, scores: Values, method: str) -> tuple[str, list[str]]:
    """Returns `Headline.joining_title` and the sentences of `Headline.joining`."""
    if method == "local" and own.staying_out == own.score:
        return "Each site trained its model alone", []
    alone, said = scores.get(f"{own.yardstick.prefix}alone"), []
    if own.staying_out is not None:
        said += [
            f"Staying out, with only a site's own data, gives {own.amount(own.staying_out)}.",
            _difference(own),
            _noise(own),
        ]
    elif alone is None:
        said.append("No site also trained by itself. The setting evaluate.baselines asks for that.")
    if alone is not None and alone != own.staying_out:
        said += ["A site that stays out trains no encoder."] * (own.staying_out is not None)
        said.append(
            f"The shared encoder, with only a site's own labels, gives {own.amount(alone)}."
        )
    return _verdict(own), said


def _verdict(own: Standing) -> str:
    low, high = own.gain_interval or (0, 0)
    # A gain of a standard error or more is not shown to be real, but neither to be absent.
    if (
        own.gain
        and own.verdict in ("unclear", "unknown")
        and abs(own.gain) > (high - low) / (2 * Z)
    ):
        side = "better" if (own.gain > 0) != own.is_an_error else "worse"
        return f"Joining scored {side}, but that may be luck"
    return VERDICTS[own.verdict]


def _noise(own: Standing) -> str:
    if own.verdict == "too few":
        return "On so few examples, a difference could well be luck."
    if not own.gain_interval:
        return "This run did not measure how much of that is noise."
    low, high = (own.end(end, "+") for end in own.gain_interval)
    within = ", so this is within noise" * (own.verdict == "unclear")
    return f"The true difference is probably between {low} and {high}{within}."


def _difference(own: Standing) -> str:
    what = "error" if own.is_an_error else "score"
    if own.gain is None or own.number(own.gain) == own.number(0):
        return f"Joining gave the same {what}."
    size = own.difference(abs(own.gain)).removeprefix("+")
    return f"With joining, the {what} was {size} {'higher' if own.gain > 0 else 'lower'}."


def _only(section: Values, site: str) -> Values:
    """Returns one site's scores, in the form of those of all sites."""
    own = section.get("sites", {}).get(site, {})
    return own | {"sites": {site: own}}


def _guessing_sites(sites: dict[str, Standing]) -> list[str]:
    names = [name for name, own in sites.items() if own.is_guessing]
    return [f"At {_some(names)}, the model is no better than guessing."] if names else []


def _clear_sites(sites: dict[str, Standing]) -> list[str]:
    said = []
    for side in ("worse", "better"):
        if names := [name for name, own in sites.items() if own.verdict == side]:
            said.append(f"Joining was clearly {side} for {_some(names)}.")
    if said and len(sites) >= MANY_SITES:
        said.append("About one site in twenty stands out by luck alone.")
    return said


def _change(own: Standing, before: float, earlier: Values, sites: Values) -> list[str]:
    had, has = (sum(site["train"] for site in each.values()) for each in (earlier, sites))
    said = [
        f"The parent run had {had:,} labels, and this one has {has:,}.",
        f"The {own.yardstick.name} went from {own.amount(before)} to {own.amount(own.score)}.",
    ]
    if earlier.keys() != sites.keys():
        return [*said, "The sites differ too, so the two are not scores of the same thing."]
    if before != own.score and (not own.interval or own.interval[0] <= before <= own.interval[1]):
        said.append("That is within noise.")
    return said + [HARDER] * (has > had)


def _without_scores(scores: Values) -> Headline:
    if any(own.get("withheld") for own in scores["sites"].values()):
        said = ["Each site's own report says how good its model is, and what joining gave it."]
        if shared := scores.get("shared_scores"):
            said.append(_of_the_shared_model(shared))
        return Headline("The scores stayed at the sites", _joined(said))
    if not scores["train"]:
        return Headline("There is no score", "There are no labels to test a model on.")
    return Headline(TOO_FEW, "No example was scored, so nothing shows what joining gave either.")


def _of_the_shared_model(scores: Values) -> str:
    """States the scores that a server gets with noise, while the sites keep their own."""
    figures = []
    for figure in (each for each in WITH_NOISE if each.name in scores):
        value, reach = scores[figure.name], Z * scores["noise"][figure.name]
        unit, most = ("%", 100) if figure.name == "accuracy" else ("", math.inf)
        values = value, max(0, value - reach), min(most, value + reach)
        middle, low, high = (written(each, figure, like=value) + unit for each in values)
        figures.append(f"{figure.title} of about {middle} ({low} to {high})")
    return (
        f"Before a site adapts it, the shared model has {' and '.join(figures)}. That is estimated "
        "from the training rows, and the brackets allow only for the noise that protects them."
    )


def _of_an_encoder(section: Values) -> Headline:
    said = [
        "An encoder turns each example into a short list of numbers, its features, from which a "
        "classifier can learn with few labels."
    ]
    if (trained := section.get("few_shot")) is not None:
        said.append(
            f"With a few labels of each class, a simple one is right {trained:.1f}% of the time, "
            f"against {section['untrained']['few_shot']:.1f}% before this run. How much of that "
            "difference is noise was not measured."
        )
    said.append("This run made no classifier, so nothing was compared with staying out.")
    return Headline("The sites trained an encoder, which predicts nothing yet", _joined(said))


def _some(sites: list[str]) -> str:
    return some(map(short, sites), MOST_NAMED)


def _joined(sentences: list[str]) -> str:
    return printable(" ".join(sentences))
