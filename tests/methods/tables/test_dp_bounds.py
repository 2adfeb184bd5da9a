"""Replacing a record or a group in a site's file moves no release of `dp-blend` past its bound.

One run gives the requests of an honest server, and spoilt copies of them those of a dishonest one.
Each neighbouring file is then read afresh, and its site answers them all, without noise.
"""

import numpy as np
import pytest
import torch

import fedkin
from cohorts import FEATURES, TARGETS, cohort
from fedkin.core.calls import delivered
from fedkin.core.releases import declaration_of
from fedkin.errors import Refusal
from fedkin.methods.sums.dp_tables import linear
from fedkin.methods.sums.dp_tables.records import Budget, Records

SIZES = [90, 100, 110]
SETTINGS = {
    "personalize.trees": 2,
    "personalize.depth": 2,
    "privacy.epsilon": 60,
}
SETTINGS |= {"personalize.own_forest": False, "personalize.own_boosting": False}
SETTINGS |= {"data.trust_target": True}  # a wild target must reach the release
WILD = {
    "age": ["1e30", "-4e18", "0", "", "61.5"],
    "dose": ["1e-30", "9999999", "", "-3"],
    "ward": ["annex", "", "17", "west"],
    "noise": ["-1e12", "0.5"],
    "births": ["many", "7", "3+", ""],
    "ill": ["yes", "no", "perhaps"],
    "grade": ["a", "c", "z"],
    "pressure": ["1e15", "-1e15", "120"],
    "days": ["0", "1e12", "3"],
    "died": ["0", "1"],
}


class Answered(BaseException):
    """Ends a run once the first site has answered."""


def write(folder, frame, target):
    columns = [
        *FEATURES,
        "births",
        *(name for key, name in TARGETS[target].items() if key != "task"),
    ]
    (folder / "sites").mkdir(exist_ok=True)
    for site, rows in frame.groupby("site"):
        kept = [*columns, *(["patient"] * ("patient" in rows))]
        rows[kept].to_csv(folder / f"sites/site-{site}.csv", index=False)


def spoilt(payload, rng):
    """Returns a request of the same shapes, in which some values are absurd."""

    def spoil(value):
        if isinstance(value, float):
            return value * float(rng.choice([1, 1e-9, -1, 0]))
        if not isinstance(value, np.ndarray) or value.dtype.kind != "f":
            return value
        absurd = rng.choice([np.nan, np.inf, -1e30, 1e4, -3.0, 0.0], value.shape)
        return np.where(rng.random(value.shape) < rng.choice([0, 0.03, 0.5]), absurd, value)

    return {name: spoil(value) for name, value in payload.items()}


def requests_of(config, monkeypatch):
    found, mean = [], Budget.mean

    def noted(budget, function, portions, /, **payload):
        found.append(
            (function, {name: np.copy(v) if np.ndim(v) else v for name, v in payload.items()})
        )
        return mean(budget, function, portions, **payload)

    with monkeypatch.context() as patch:
        patch.setattr(Budget, "mean", noted)
        fedkin.run(config, overrides=SETTINGS, progress=False)
    # Three sites are too few to be asked for a sketch, which takes what a gradient does.
    return found + [(linear.sketch, sent) for asked, sent in found if asked is linear.gradient][-2:]


def answers(config, requests, monkeypatch):
    """Returns the first site's reply to each request."""
    replies, read = [], Records.of

    def answering(site, inputs):
        patch.setattr(Records, "of", read)
        assert int(site.sizes) == SIZES[0]
        method = fedkin.DPBlend(trees=2, depth=2).suited_to(inputs)
        for function, payload in requests:
            sent = {
                n: torch.tensor(v) if isinstance(v, np.ndarray) else v for n, v in payload.items()
            }
            replies.extend(function(method, site, **delivered(sent, [0])).values())
        raise Answered

    with monkeypatch.context() as patch, pytest.raises(Answered):
        patch.setattr(Records, "of", answering)
        fedkin.run(config, overrides=SETTINGS, progress=False)
    return replies


def prepared(tmp_path, target, by_group=False):
    frame = cohort(SIZES, bend=1.5, gaps=0.1).sort_values("site", kind="stable", ignore_index=True)
    frame["births"] = np.resize(["0", "1", "2", "3+"], len(frame))
    frame = frame.astype(dict.fromkeys(WILD, object))
    if by_group:
        frame["patient"] = [f"p{row // 3}" for row in range(len(frame))]
    write(tmp_path, frame, target)
    named = {name: value for name, value in TARGETS[target].items() if name != "task"}
    config = fedkin.init(tmp_path / "sites", tmp_path / "job.toml", **named)
    assert ('\ngroup = "patient"' in config.read_text()) == by_group
    return frame, config


@pytest.mark.mostly_slow(every=3)
@pytest.mark.parametrize(
    ("target", "by_group"),
    [*((target, False) for target in TARGETS), ("grades", True), ("number", True)],
)
def test_no_neighbour_moves_a_release_past_its_bound(tmp_path, monkeypatch, target, by_group):
    rng, (frame, config) = np.random.default_rng(0), prepared(tmp_path, target, by_group)
    requests = requests_of(config, monkeypatch)
    requests += [(function, spoilt(payload, rng)) for function, payload in requests * 2]
    asked = {function.__name__ for function, _ in requests}
    assert asked >= {"census", "zoom", "moments", "gradient", "histograms", "leaf_totals"}

    size, most = 3 if by_group else 1, dict.fromkeys(asked, 0.0)
    before = answers(config, requests, monkeypatch)
    for _ in range(6):
        changed, first = frame.copy(), size * rng.integers(SIZES[0] // size)
        for column, cells in WILD.items():
            changed.loc[first : first + size - 1, column] = rng.choice(cells)
        write(tmp_path, changed, target)
        after = answers(config, requests, monkeypatch)
        for (function, _), one, other in zip(requests, before, after, strict=True):
            [release] = declaration_of(function).releases.values()
            share = float((one - other).norm()) * (SIZES[0] / size) / release.sensitivity
            assert share <= 1 + 1e-6, function.__name__
            most[function.__name__] = max(most[function.__name__], share)
    del most["units"]  # which depends on no cell
    assert min(most.values()) > 0.3  # so no bound is far too wide, and the files did change


def test_groups_do_not_shrink_the_shared_model(tmp_path):
    _, config = prepared(tmp_path, "number", by_group=True)
    scores = fedkin.run(config, overrides=SETTINGS, progress=False).report["personalize"]
    assert scores["shared_scores"]["rmse"] == pytest.approx(scores["rmse"], rel=0.2)


def test_a_misshapen_request_is_refused(tmp_path, monkeypatch):
    _, config = prepared(tmp_path, "binary")
    function, payload = next(
        each for each in requests_of(config, monkeypatch) if "gains" in each[1]
    )
    by_row = payload | {"gains": np.tile(payload["gains"], (SIZES[0], 1))}
    with pytest.raises((Refusal, fedkin.RunError), match="misshapen 'gains'"):
        answers(config, [(function, by_row)], monkeypatch)
