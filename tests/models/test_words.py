"""A text's hashed words."""

import hashlib

import numpy as np
import pytest

from fedkin.models.words import WIDTH, hashed_words, weighted_words, words_of


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Why? It's 3D,\tnot 2d", ["why", "?", "it", "'", "s", "3d", ",", "not", "2d"]),
        ("मुझे खुशी है।", ["मुझे", "खुशी", "है", "।"]),
        ("Всё ХОРОШО", ["всё", "хорошо"]),
        ("Straße cafe\u0301 \uff21\uff22", ["strasse", "café", "ab"]),
        ("我爱GPU了", ["我", "爱", "gpu", "了"]),
        ("ไปดี", ["ไ", "ป", "ด", "ี"]),
        ("good\U0001f600\u2764\ufe0f", ["good", "\U0001f600", "\u2764"]),
        ("hy\u00adphen क्\u200dष", ["hyphen", "क्ष"]),
        (" \n\0\ud800", []),
    ],
    ids=["English", "Hindi", "Russian", "forms", "Chinese", "Thai", "emoji", "joiners", "none"],
)
def test_words_are_found_in_every_script(text, words):
    assert list(words_of(text)) == words


def test_a_word_counts_once_and_most_at_the_start():
    second, third = 1 + 40 / 11, 1 + 40 / 12
    expected = {"no": 5, "pain": second, "no pain": 0.6 * second, "pain no": 0.6 * third}
    assert weighted_words("No pain no pain") == pytest.approx(expected)


def test_a_row_is_the_signed_sum_of_its_words_at_unit_length():
    text, expected = " ".join(f"w{number}" for number in range(500)), np.zeros(WIDTH)
    for word, weight in weighted_words(text).items():
        digest = hashlib.blake2b(word.encode(), digest_size=8).digest()
        expected[(digest[0] + 256 * digest[1]) // 2 % WIDTH] += weight * (1 - 2 * (digest[0] % 2))
    rows = hashed_words(["", text, "another text"])
    assert rows.dtype == np.float32 and not rows[0].any()
    np.testing.assert_allclose(rows[1], expected / np.linalg.norm(expected), atol=1e-6)


def test_the_columns_are_those_that_stored_models_were_fitted_to():
    [row] = hashed_words(["Chest 痛"])
    found = {int(column): round(float(row[column]), 4) for column in row.nonzero()[0]}
    assert found == {2523: -0.3777, 3299: -0.6296, 3740: 0.6789}
