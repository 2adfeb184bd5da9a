import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedkin
from fedkin.data import IID


def numbered(count, test=0, classes=10):
    """Each example's one feature is its row number, so it can be traced through a split."""
    rows = np.arange(count + test)
    parts = rows[:, None], rows % classes
    held = tuple(part[count:] for part in parts) if test else None
    return fedkin.Dataset.from_arrays(*(part[:count] for part in parts), test=held)


def origins(sites, rows):
    return sites.inputs[rows, 0].long().tolist()


def classes_of(sites, rows):
    return set(sites.labels[rows].tolist())


@given(
    by=st.sampled_from(
        [
            IID(),
            fedkin.Classes(3),
            fedkin.Classes(2, pattern="random"),
            fedkin.Classes(3, sizes=(9, 200)),
            fedkin.Dirichlet(0.05, min_size=20),
        ]
    ),
    count=st.integers(1, 25),
    own_test=st.sampled_from([0, 90]),
    test=st.sampled_from([None, 0.0, 0.3]),
    validation=st.sampled_from([0.0, 0.2]),
    seed=st.integers(0, 1000),
)
def test_parts_are_disjoint_and_never_empty(by, count, own_test, test, validation, seed):
    sites = fedkin.split(
        numbered(1000, own_test),
        count,
        by,
        test=test,
        validation=validation,
        labels_per_site=4,
        seed=seed,
    )
    used = [
        row for part in ("train", "validation", "test") for row in origins(sites, sites.rows(part))
    ]
    assert len(used) == len(set(used))
    assert sites.labels.tolist() == (sites.inputs[:, 0] % 10).tolist()
    for site in sites.sites:
        assert len(site.labeled) == min(4, len(site.train)) > 0
        assert set(site.labeled) <= set(site.train)
    if own_test and test is None:
        assert (
            max(origins(sites, sites.rows("train")))
            < 1000
            <= min(origins(sites, sites.rows("test")))
        )


def test_iid_sites_are_equal_in_size_and_mix():
    sites = fedkin.split(numbered(1003), 7, test=0)
    assert {len(site.train) for site in sites.sites} == {143, 144}
    assert {int(n) for s in sites.sites for n in sites.labels[s.train].bincount()} == {14, 15}


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [("ring", [{0, 1}, {1, 2}, {2, 3}]), ("disjoint", [{0, 1}, {2, 3}, {4, 5}])],
)
def test_a_site_is_trained_and_tested_on_its_own_classes(pattern, expected):
    sites = fedkin.split(numbered(500, test=100), 3, fedkin.Classes(2, pattern=pattern))
    assert [classes_of(sites, site.train) for site in sites.sites] == expected
    assert [classes_of(sites, site.test) for site in sites.sites] == expected


def test_cgpfls_split_has_skewed_sizes_within_their_bounds():
    by = fedkin.Classes(3, sizes=(400, 5000))
    sites = fedkin.split(numbered(60_000, test=10_000), 40, by, test=0.25, labels_per_site=15)
    sizes = [len(site.train) + len(site.test) for site in sites.sites]
    assert 400 <= min(sizes) < np.median(sizes) < np.mean(sizes) < 3000 < max(sizes) <= 5000
    assert len(sites.rows("test")) / sum(sizes) == pytest.approx(0.25, abs=0.001)
    assert classes_of(sites, sites.sites[39].labeled) == {9, 0, 1}


def test_a_thousand_skewed_sites_each_get_their_minimum():
    sites = fedkin.split(numbered(60_000), 1000, fedkin.Dirichlet(0.1, min_size=40), test=0)
    assert min(len(site.train) for site in sites.sites) >= 40
    assert sorted(origins(sites, sites.rows("train"))) == list(range(60_000))
    largest_class = [sites.labels[s.train].bincount().max() / len(s.train) for s in sites.sites]
    assert np.mean(largest_class) > 0.6


@pytest.mark.parametrize(
    ("count", "by", "message"),
    [
        (
            30,
            fedkin.Dirichlet(0.1, min_size=40),
            "30 sites x at least 40 examples = 1200, .* only 1000",
        ),
        (6, fedkin.Classes(2, pattern="disjoint"), "6 sites x 2 disjoint classes = 12"),
        (2, fedkin.Classes(11), "only 10"),
        (20, fedkin.Classes(1, sizes=(60, 90)), "need 120 of it, and there are 100"),
        (10**9, IID(), "there are 1000 examples"),
    ],
)
def test_an_impossible_split_is_refused_with_the_arithmetic(count, by, message):
    with pytest.raises(fedkin.InputError, match=message):
        fedkin.split(numbered(1000), count, by)


def test_unlabeled_examples_are_shared_out_and_never_held_out():
    data = fedkin.Dataset.from_arrays(np.zeros((100, 1)), ["cat", "dog"] * 10 + [None] * 80)
    sites = fedkin.split(data, 2, fedkin.Classes(1), test=0.2)
    assert [(len(s.train), len(s.labeled), len(s.test)) for s in sites.sites] == [(48, 8, 2)] * 2


def test_the_seed_alone_decides_the_split():
    digests = [fedkin.split(numbered(100), 4, seed=seed).digest() for seed in (0, 0, 1)]
    assert digests[0] == digests[1] != digests[2]
