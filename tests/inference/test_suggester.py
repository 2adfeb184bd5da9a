"""Which examples are suggested, on clusters whose classes are known."""

import pytest
import torch

from fedkin.inference import suggesting
from fedkin.inference.suggesting import Suggester
from fedkin.tasks import TASKS

CLASSES = TASKS["classes"]


def clusters(sizes, noise=0.02, width=8):
    cluster = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    scatter = torch.randn(len(cluster), width, generator=torch.Generator().manual_seed(0))
    return cluster, torch.eye(len(sizes), width)[cluster] + noise * scatter


def first_of_each(cluster, names, each=1):
    labels = [None] * len(cluster)
    for number, name in enumerate(names):
        for at in (cluster == number).nonzero()[:each, 0]:
            labels[at] = name
    return labels


def test_without_a_model_one_of_each_cluster_that_has_no_label_comes_first():
    cluster, points = clusters([60, 20, 10, 10])
    suggester = Suggester(points, None, CLASSES, [])
    assert sorted(cluster[suggester.next([None] * 100, 4)].tolist()) == [0, 1, 2, 3]
    assert sorted(cluster[suggester.next(first_of_each(cluster, "a"), 3)].tolist()) == [1, 2, 3]


def test_what_the_model_is_unsure_of_comes_first():
    cluster, points = clusters([60, 20, 10, 10])
    outputs = torch.where(cluster[:, None] == 3, 0.0, 5.0)
    assert cluster[Suggester(points, outputs, TASKS["labels"], ["a"]).next([None] * 100, 1)] == 3


def found_of_rare_classes(sizes):
    cluster, points = clusters(sizes, noise=0.4, width=200)
    suggester = Suggester(points, 2 * points[:, :3], CLASSES, "abc")
    return suggester.next(first_of_each(cluster, "abc", 2), 12), cluster


def test_rare_classes_are_found_where_herding_alone_finds_the_common_one(monkeypatch):
    picked, cluster = found_of_rare_classes([540, 30, 30])
    assert (cluster[picked] > 0).sum() >= 9
    even = found_of_rare_classes([200, 200, 200])[0]
    monkeypatch.setattr(suggesting, "POWER", 0)
    assert (cluster[found_of_rare_classes([540, 30, 30])[0]] > 0).sum() <= 3
    assert found_of_rare_classes([200, 200, 200])[0] == even


@pytest.mark.parametrize("task", ["classes", "labels", "anomaly"])
def test_one_new_label_lets_a_hunt_find_the_last_few_of_many(task):
    cluster, points = clusters([5000, 5000, 6], noise=0.05, width=120)
    outputs = points[:, :1].abs() if task == "anomaly" else 5 * points[:, :2]
    suggester = Suggester(points, outputs, TASKS[task], ["a", "b"])
    labels = first_of_each(cluster, ["a", "b", "b|new" if task == "labels" else "new"])
    assert sorted(suggester.next(labels, 5, hunt="NEW")) == list(range(10_001, 10_006))
    assert suggester.next(labels, 2, hunt="unheard of") == suggester.next(labels, 2)


def test_a_class_that_the_model_rules_out_can_be_hunted_once_it_has_a_label():
    cluster, points = clusters([50, 50, 4])
    outputs = torch.cat([5 * points[:, :2], torch.full((104, 1), -1e6)], 1)
    picked = Suggester(points, outputs, CLASSES, "abc").next(first_of_each(cluster, "abc"), 3, "c")
    assert cluster[picked].tolist() == [2, 2, 2]


@pytest.mark.parametrize("hunt", [None, "b"])
def test_every_open_example_is_reached_and_no_other(monkeypatch, hunt):
    monkeypatch.setattr(suggesting, "FEWEST_CANDIDATES", 5)
    cluster, points = clusters([50, 10])
    suggester = Suggester(points, 40 * points[:, :2], CLASSES, "ab")
    labels, reached = first_of_each(cluster, "ab"), []
    while picked := suggester.next(labels, 2, hunt, without={7, 55}):
        reached += picked
        for at in picked:
            labels[at] = "ab"[cluster[at]]
    assert sorted(reached) == sorted(set(range(60)) - {0, 50, 7, 55})


def test_equal_examples_and_outputs_that_overflowed_still_give_a_batch():
    outputs = torch.tensor([[torch.nan, 0], [torch.inf, -torch.inf]]).repeat(5, 1)
    suggester = Suggester(torch.ones(10, 200), outputs, CLASSES, "ab")
    assert sorted(suggester.next(["a", "b"] + [None] * 8, 20)) == list(range(2, 10))
