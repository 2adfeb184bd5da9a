"""Finding a column of prose, and choosing the sentence encoder for it."""

import json
import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from fedkin.core.text import in_words
from fedkin.core.text_rows import BYTES_A_TOKEN, SHAPE, as_rows
from fedkin.data.names import column_key
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.records import Records
from fedkin.data.readers.tables.labels import label_keys
from fedkin.data.readers.tables.table import Table
from fedkin.errors import InputError
from fedkin.models import Model, hub, huggingface
from fedkin.models.words import UNSPACED
from fedkin.planning.encoder import FROM_SCRATCH, Choice, cores, machine

ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
SAMPLE = 500
"""The cells or texts of a site that are judged."""

LEAST_FILLED, LEAST_DISTINCT = 0.8, 0.5
FEW_COLUMNS = 3
WORDS_ALONE, WORDS_BESIDE_FEW, WORDS_BESIDE_MANY = 2, 8, 25
"""The mean length that prose needs. The more else a table holds, the likelier it is a comment."""
TEXT_NAME = re.compile(r"((full|raw|free) )?(text|sentence|message|document|review|tweet)s?")

ENGLISH_WORDS = frozenset(
    re.findall(
        r"\w+",
        "the and of to is it that this with you for not are from but when what which were been "
        "they would there should how have be can my at on or if your we he she his had i in was",
    )
)
OTHER_WORDS = frozenset(
    re.findall(
        r"\w+",
        "der die das und ist nicht ich ein eine mit auf den zu von sie sich auch kein keine "
        "el la los las de que y una por con para es del se lo muy su un pero "
        "le les des et est une pas je du dans pour qui il sur avec "
        "che di non della sono gli uma com em mais meu eu da "
        "het een van niet ik zijn och att det jag og ikke jeg "
        "nie jest na ja ei bir ve bu yang dan ini tidak ang ng mga kwa",
    )
)
"""The commonest words of other languages that are written in Latin letters."""
MOST_FOREIGN = 0.1
"""The share of a site's texts that may be in other languages, for an English encoder."""
SECONDS_A_STEP = 4.5e-10
"""What one core takes for each token, layer and squared width."""
log = logging.getLogger("fedkin")


@dataclass(frozen=True)
class Texts:
    """These are the facts about the sites' texts that the choice of an encoder rests on."""

    count: int
    samples: Mapping[str, list[str]] | None = None
    """Some texts of each site. A coordinator sees none, and then lacks the next too."""
    tokens: float = 0.0

    @classmethod
    def of(cls, read: Mapping[str, Records]) -> "Texts":
        samples = {name: _sample(own) for name, own in read.items()}
        tokens = sum(
            len(read[name]) * np.mean([2 + len(text.encode()) / BYTES_A_TOKEN for text in own])
            for name, own in samples.items()
            if own
        )
        return cls(sum(map(len, read.values())), samples, float(tokens))


def guess_text(read: Mapping[str, Records], settings: ReadOptions) -> str | None:
    """Returns data.text if the sites' tables have a column of prose, and announces it."""
    tables = [own.store for own in read.values() if isinstance(own.store, Table) and own.headers]
    samples: dict[str, list[list[str]]] = defaultdict(list)
    for table in filter(len, tables):
        rows = np.arange(len(table))[:: len(table) // SAMPLE + 1]
        for key, cells in table.cells.items():
            is_word = np.isnan(cells.numbers[rows]) & ~cells.is_empty[rows]
            is_filled = is_word.mean() > 0 and is_word.sum() >= (~cells.is_empty[rows]).sum() / 2
            samples[key].append(cells.text_in(rows[is_word]).to_pylist() if is_filled else [])
    rows_judged = sum(len(range(0, len(own), len(own) // SAMPLE + 1)) for own in tables)
    used = (*settings.categorical, *(settings.numeric or ()), *(settings.covariates or ()))
    lengths = {}
    for key, by_site in samples.items():
        texts = [text for own in by_site for text in own]
        is_everywhere = len(by_site) == len(list(filter(len, tables)))
        is_filled = is_everywhere and len(texts) >= LEAST_FILLED * rows_judged
        is_varied = len(set(texts)) >= min(LEAST_DISTINCT * len(texts), SAMPLE / 5)
        is_free = key not in map(column_key, used)
        if is_filled and is_free and (is_varied or TEXT_NAME.fullmatch(key)):
            lengths[key] = float(np.mean(list(map(_length, texts))))
    if not lengths:
        return None
    key = max(lengths, key=lengths.__getitem__)
    name = next(table.names[key] for table in tables if key in table.names)
    has_label = any(label in own.headers for own in read.values() for label in label_keys(settings))
    others = len(samples) - 1 - (not has_label)
    least = WORDS_BESIDE_FEW if others <= FEW_COLUMNS else WORDS_BESIDE_MANY
    if lengths[key] >= (WORDS_ALONE if others < 1 or TEXT_NAME.fullmatch(key) else least):
        otherwise = " To learn from the table without it, list it in data.ignore." * (others > 0)
        log.info("Took '%s' as data.text. --text names another.%s", name, otherwise)
        return name
    if lengths[key] >= WORDS_BESIDE_FEW:
        log.info("'%s' holds comments, which are left out. --text would learn from them.", name)
    return None


def choose_for_texts(named: str | None, texts: Texts, has_gpu: bool) -> Choice:
    """Takes the encoder that the user named, or else the default for the texts' languages."""
    if named == FROM_SCRATCH:
        raise InputError("Texts need a published sentence encoder. Name one, or none at all.")
    usual, why = _for_their_languages(texts)
    weights = named or usual
    if not (named or hub.is_within_reach(weights)):
        raise InputError(
            f"Texts need a sentence encoder. {weights} is not on this machine, and cannot be "
            "fetched from Hugging Face. Try again with a connection. Or, on another machine, "
            f"run `hf download {weights} --local-dir encoder`, copy that folder here, and give "
            "`--encoder encoder`."
        )
    model = Model(weights=weights).completed()
    if named:  # so that a model that cannot be used is refused now
        _try(model)
    assert model.architecture
    config = json.loads(model.architecture)
    steps = config.get("num_hidden_layers", 12) * config.get("hidden_size", 768) ** 2
    seconds = SECONDS_A_STEP * steps * texts.tokens / cores(has_gpu)
    reason = (
        f"The encoder is {weights}, {'as asked' if named else why}. It reads a text in windows of "
        f"{config[huggingface.RECIPE]['window']} tokens."
    )
    if texts.tokens:
        reason += (
            f" Embedding {texts.count:,} texts takes about {in_words(seconds)} on "
            f"{machine(has_gpu)}, once."
        )
    return Choice(model, None, reason)


def _for_their_languages(texts: Texts) -> tuple[str, str]:
    """Returns the default encoder, and why."""
    if texts.samples is None:
        return MULTILINGUAL, (
            "since no site tells its language. If all texts are in English, give "
            f"--encoder {ENGLISH}, which is faster"
        )
    for site, sample in texts.samples.items():
        if need_other_languages(sample):
            return MULTILINGUAL, f"since some texts at {site} are not in English"
    return ENGLISH, "for English"


def need_other_languages(texts: Sequence[str]) -> bool:
    """Says whether too many of a site's texts show another language than English."""
    return sum(map(_is_foreign, texts)) > MOST_FOREIGN * len(texts)


def _is_foreign(text: str) -> bool:
    """Terse English has few of its common words too, so only a long text is judged by that."""
    words = _words(text.casefold())
    english = sum(word in ENGLISH_WORDS for word in words)
    other = sum(_weight(word) for word in words if word in OTHER_WORDS or not word.isascii())
    return other > max(english, len(words) / 12) or (len(words) >= 40 and not english)


def _words(text: str) -> list[str]:
    runs = groupby(text, lambda character: unicodedata.category(character)[0] in "LM")
    return ["".join(run) for is_word, run in runs if is_word]


def _weight(word: str) -> float:
    """Counts a run of letters in words, of which a script without spaces has one in two."""
    return max(1, len(UNSPACED.findall(word)) / 2)


def _length(text: str) -> float:
    """The words of a text. A path or a code has no spaces, and so is one."""
    return sum(_weight(piece) for piece in text[:2000].split() if any(map(str.isalpha, piece)))


def _sample(records: Records) -> list[str]:
    if not (isinstance(records.store, Table) and records.are_texts):
        return []
    rows = records.rows[:: len(records) // SAMPLE + 1]
    return list(filter(None, records.store.texts.take(rows).to_pylist()))


def _try(model: Model) -> None:
    encoder = model.build(SHAPE).eval().requires_grad_(False)
    try:
        encoder(as_rows(["A text to try it on."]))
    except InputError:
        raise
    except Exception as error:  # its network and its tokenizer may not fit in any way
        raise InputError(f"{model.weights} fails on a text: {error}") from error
