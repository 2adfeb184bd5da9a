"""What a reader needs first: how good the model is, and what joining gave over staying out."""

from dataclasses import dataclass
from typing import Literal

from fedkin.core.state import Values
from fedkin.core.text import printable, some
from fedkin.errors import InputError, suggest
from fedkin.metrics.base import LOWER_IS_BETTER, Metrics, Reading, Yardstick, Z, written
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
MOST_NAMED = 3
MANY_SITES = 10
"""Among this many, a site may well stand out by chance."""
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
    section, metrics = scores_in(results), metrics_in(results["data"])
    sites, parent = section["sites"], results.get("parent", {})
    if site is not None and site not in sites:
        raise InputError(f"There is no site named '{site}'. {suggest(site, list(sites)[:100])}")
    scores = section if site is None else sites[site]
    own = Standing.of(metrics, scores, metrics.yardstick(scores))
    if not own.reading:
        return _without_scores(section, list(sites.values()) if site is None else [scores], site)
    title, quality = judged(own, scores["test"])
    if own.score is None:
        return Headline(title, quality, standing=own)
    joining_title, joining = _joining(own, scores, section["method"])
    if site is None and len(sites) > 1:
        each = {name: Standing.of(metrics, s, own.yardstick) for name, s in sites.items()}
        joining += _site_by_site(each)
        guessers = [name for name, standing in each.items() if standing.is_guessing]
        if guessers and own.against_guessing == "better":
            quality += f" At {_some(guessers)}, the model is no better than guessing."
    earlier = parent.get("sites", {})
    if site is not None:
        parent = earlier.get(site, {})
        earlier = {site: parent}
    before, change = parent.get(own.yardstick.figure.name), ""
    if before is not None:
        change = _change(own, before, sum(s["train"] for s in earlier.values()), scores["train"])
    return Headline(title, quality, joining_title, _joined(joining), change, own, before)


def metrics_in(data: Values) -> Metrics:
    """Returns a run's metrics, given the section "data" of its results."""
    return TASKS[data.get("task", "classes")].metrics(data["classes"])


def scores_in(results: Values) -> Values:
    """Returns the section "personalize", with the counts of all sites together."""
    section = results["personalize"]
    sites = section["sites"].values()
    return {count: sum(site[count] for site in sites) for count in ("train", "test")} | section


def judged(own: Standing, tested: int) -> tuple[str, str]:
    """Returns `Headline.title` and `Headline.quality`, for scores that have a reading."""
    assert own.reading
    claim, guess, too_few, remarks = own.reading
    if own.score is None:
        return printable(claim), _joined(remarks)
    if too_few:
        said = f"{claim}. But that is on only {too_few}, and could be far off."
        return "Too few examples were scored to say how good the model is", _joined([said])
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
    return claim, _joined([said, *remarks])


def _joining(own: Standing, scores: Values, method: str) -> tuple[str, list[str]]:
    alone, name = scores.get(f"{own.yardstick.prefix}alone"), own.yardstick.name
    if method == "local" and own.staying_out == own.score:
        return "Each site trained its model alone", []
    title, said = VERDICTS[own.verdict], []
    if own.staying_out is not None:
        said.append(f"Staying out, the {name} would be {own.amount(own.staying_out)}.")
        difference = f"Joining changed it by {own.difference(own.gain)}"
        if own.gain_interval:
            low, high = (own.end(end, "+") for end in own.gain_interval)
            noise = ", so this is within noise" * (own.verdict == "unclear")
            said.append(
                f"{difference}. The true change is probably between {low} and {high}{noise}."
            )
        elif own.verdict == "too few":
            said.append("On so few examples, a difference could well be luck.")
        else:
            title = "It is not known whether joining made a clear difference"
            said.append(f"{difference}, but this run did not measure how much of it is noise.")
    elif alone is None:
        said.append("No site trained by itself, as evaluate.baselines = true would have it do.")
    if alone is not None and alone != own.staying_out:
        said.append(f"With the shared encoder but only its own labels, it is {own.amount(alone)}.")
    return title, said


def _site_by_site(sites: dict[str, Standing]) -> list[str]:
    """Names the sites that clearly lost or gained, which a total can hide."""
    said = []
    for side in ("worse", "better"):
        if names := [name for name, own in sites.items() if own.verdict == side]:
            said.append(f"Joining was clearly {side} for {_some(names)}.")
    if said and len(sites) >= MANY_SITES:
        said.append("About one site in twenty stands out by luck alone.")
    return said


def _change(own: Standing, before: float, had: int, has: int) -> str:
    assert own.score is not None
    said = [
        f"The parent run had {had:,} labels, and this one has {has:,}.",
        f"The {own.yardstick.name} went from {own.amount(before)} to {own.amount(own.score)}.",
    ]
    if not own.interval or own.interval[0] <= before <= own.interval[1]:
        said += ["That is within noise."] * (before != own.score)
    return _joined(said + [HARDER] * (has > had))


def _without_scores(section: Values, sites: list[Values], site: str | None) -> Headline:
    if any(own.get("withheld") for own in sites):
        said = ["Each site's own report says how good its model is, and what joining gave it."]
        if site is None and (shared := section.get("shared_scores")):
            said.append(_of_the_shared_model(shared))
        return Headline("The scores stayed at the sites", _joined(said))
    if not any(own["train"] for own in sites):
        return Headline("There is no score", "There are no labels to train or test on.")
    return Headline(
        "Too few examples were scored to say how good the model is",
        "No labeled example could be held out for testing. So nothing shows what joining gave.",
    )


def _of_the_shared_model(scores: Values) -> str:
    """States the scores that a server gets with noise, while the sites keep their own."""
    titles = {"accuracy": "an accuracy", "rmse": "a typical error", "log_loss": "a log loss"}
    forms = {"accuracy": "{:.1f}%", "rmse": "{:.4g}", "log_loss": "{:.3f}"}
    figures = []
    for name in (name for name in titles if name in scores):
        value, reach = scores[name], Z * scores["noise"][name]
        most = min(100, value + reach) if name == "accuracy" else value + reach
        middle, low, high = map(forms[name].format, (value, max(0, value - reach), most))
        figures.append(f"{titles[name]} of about {middle} ({low} to {high})")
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


def _joined(sentences: list[str] | tuple[str, ...]) -> str:
    return printable(" ".join(sentences))
