"""A server that reads real sites' sums with a dictionary."""

import numpy as np
import pytest
import torch

from fedkin.models.words import WIDTH, hashed_words
from notes import write_job
from wired import Consortium, assert_same_models, simulated

COMMON, RARE, COPIED = "тайна", "секрет", "копия"
"""None is in the encoder's vocabulary, so only hashed words can show them."""
DICTIONARY = [COMMON, RARE, COPIED, *(f"слово{number}" for number in range(150))]
EXACT = {"privacy.exact": True}


def with_secrets(site, rows):
    """Every text of one class has a common word. Two texts at one site have a rare one, and one
    that is there three times has a third."""
    rows = [r | {"note": f"{COMMON} {r['note']}"} if r["label"] == "heart" else r for r in rows]
    if site == "east":
        rows[:2] = [row | {"note": f"{RARE} {row['note']}"} for row in rows[:2]]
        rows[2:3] = 3 * [rows[2] | {"note": f"{COPIED} {rows[2]['note']}"}]
    return rows


def with_numbers(site, rows):
    noise = np.random.default_rng(0).normal(size=50)
    pairs = zip(with_secrets(site, rows), noise, strict=False)
    return [row | {"label": 3 * (row["label"] == "heart") + error} for row, error in pairs]


def learnt(sites):
    """Returns every tensor that the server got from a sum, but the noisy counts of class names."""
    sums = (fields for function, _, fields in sites.totals if function != "buckets")
    return [own for fields in sums for own in fields.values() if torch.is_tensor(own)]


def read(tensors):
    """Returns how large each word's column is, against the largest in any row that could be words.

    Such a row ends with the words, and maybe with a count or an intercept.
    """
    columns = np.abs(hashed_words(DICTIONARY)).argmax(1)
    found = torch.zeros(len(DICTIONARY))
    for tensor in tensors:
        for axis in (at for at, size in enumerate(tensor.shape) if size >= WIDTH):
            rows = tensor.movedim(axis, -1).reshape(-1, tensor.shape[axis]).abs()
            for words in (rows[:, -WIDTH:], rows[:, -WIDTH - 1 : -1]):
                sizes = words[:, columns] / words.amax(1, keepdim=True).clamp(min=1e-9)
                found = torch.maximum(found, sizes.amax(0))
    return dict(zip(DICTIONARY, found.tolist(), strict=True))


def run(folder, overrides, change=with_secrets):
    is_exact = overrides.get("privacy.exact")
    sites = Consortium(write_job(folder, change), policy="exact = true" if is_exact else "")
    sites.run(overrides)
    return sites


def test_a_dictionary_would_read_a_total_of_words():
    texts = [f"{COMMON} the patient"] * 60 + [f"{RARE} the patient"]
    found = read([torch.from_numpy(hashed_words(texts)).sum(0)])
    assert {word for word, size in found.items() if size} == {COMMON, RARE}


@pytest.mark.mostly_slow(every=4)
@pytest.mark.parametrize(
    ("overrides", "change"),
    [
        ({}, with_secrets),
        ({"privacy.epsilon": 8.0}, with_secrets),
        ({"data.task": "number"}, with_numbers),
        ({"data.task": "number"} | EXACT, with_numbers),
    ],
    ids=["default", "epsilon", "a number", "a number, exact"],
)
def test_a_dictionary_reads_nothing(tmp_path, overrides, change):
    sums = learnt(run(tmp_path, overrides, change))
    assert sums and not any(read(sums).values())


def test_an_exact_run_shows_the_words_that_three_records_of_a_site_share(tmp_path):
    sites = run(tmp_path, EXACT)
    found = read(learnt(sites))
    assert max(found, key=found.get) == COMMON
    assert found[RARE] == found[COPIED] == 0
    assert max(own.numel() for own in learnt(sites)) < 10 * WIDTH  # no products of words
    assert_same_models(simulated(tmp_path, EXACT), sites.outs)
