"""What a list of candidate words reads from a class's total of sentence vectors.

    python benchmarks/text_totals.py TABLE.csv

Each text of a total has one word of the list. The reader embeds the whole list, and guesses as many
words as the total has texts. The figures are the share of those guesses that are right.

In a form, the texts differ only in that word, and the reader knows the form. Otherwise the word is
put among those of a text from TABLE.csv, and the reader learns from other texts of that table.
Each is tried without noise, and with the least that the default epsilon puts on a total.
"""

import csv
import sys

import numpy as np
import scipy
import torch

from fedkin import Model
from fedkin.core.text_rows import SHAPE
from fedkin.methods.sums.class_totals import SENSITIVITY
from fedkin.models.sentence_files import parsed
from fedkin.planning.texts import ENGLISH
from fedkin.privacy.budget import cost_of
from fedkin.privacy.settings import USUAL_DELTA, USUAL_EPSILON

CANDIDATES, KNOWN, HIDDEN, DRAWS = 2000, 400, 200, 20
SIZES = (3, 6, 12, 24, 48, 96)
FORM = "Seen today with {}."
NOISE = SENSITIVITY / cost_of(USUAL_EPSILON, USUAL_DELTA) ** 0.5


class Reader:
    def __init__(self):
        self.encoder = Model(weights=ENGLISH).build(SHAPE).eval()
        tokens = parsed(self.encoder.saved_tokenizer()).get_vocab()
        rare = sorted(w for w, at in tokens.items() if at > 15_000 and w.isalpha() and w.isascii())
        self.rng = np.random.default_rng(0)
        self.words = self.rng.choice(rare, CANDIDATES, replace=False)
        self.listed = self.vectors(map(FORM.format, self.words))

    @torch.no_grad()
    def vectors(self, texts):
        return self.encoder.sentences(list(texts)).double().numpy()

    def total(self, vectors, noise):
        return vectors.sum(0) + noise * self.rng.normal(size=vectors.shape[1])

    def in_a_form(self, size, noise):
        """Such a total is a sum of rows of the list, which least squares finds among them."""
        held = self.rng.choice(CANDIDATES, size, replace=False)
        total = self.total(self.listed[held], noise)
        weights, _ = scipy.optimize.nnls(self.listed.T, total, maxiter=50_000)
        return np.isin(np.argsort(-weights)[:size], held).mean()

    def among_others(self, texts, sizes, noise):
        """Matches each word against the total, in the directions in which texts vary least."""
        known, texts = self.vectors(texts[:KNOWN]), texts[KNOWN : KNOWN + HIDDEN]
        held, hidden = self.rng.choice(CANDIDATES, len(texts), replace=False), []
        for text, word in zip(texts, self.words[held], strict=True):
            words = text.split()
            words.insert(self.rng.integers(len(words) + 1), word)
            hidden.append(" ".join(words))
        hidden = self.vectors(hidden) - known.mean(0)
        spread = np.cov(known.T) + np.cov(self.listed.T)
        spread += 0.1 * np.trace(spread) / len(spread) * np.eye(len(spread))
        listed = self.listed - self.listed.mean(0)
        filters = np.linalg.solve(spread, listed.T).T
        filters /= np.sqrt((filters * listed).sum(1, keepdims=True))

        def share(size):
            own = self.rng.choice(len(hidden), size, replace=False)
            total = self.total(hidden[own], noise)
            return np.isin(np.argsort(-filters @ total)[:size], held[own]).mean()

        return [np.mean([share(size) for _ in range(DRAWS)]) for size in sizes]


def main(table):
    with open(table, encoding="utf-8", newline="") as file:  # noqa: PTH123
        texts = [row["text"] for row in csv.DictReader(file)]
    reader = Reader()
    rows = {"chance": [size / CANDIDATES for size in SIZES]}
    for name, noise in (("", 0), (", with noise", NOISE)):
        draws = range(DRAWS if noise else 1)
        rows[f"a form{name}"] = [
            np.mean([reader.in_a_form(n, noise) for _ in draws]) for n in SIZES
        ]
        rows[f"free texts{name}"] = reader.among_others(texts, SIZES, noise)
    print("texts in the total", *SIZES, sep="\t")
    for name, shares in rows.items():
        print(name, *(f"{100 * share:.0f}" for share in shares), sep="\t")


if __name__ == "__main__":
    main(*sys.argv[1:])
