"""How many threads a run takes, given what a pretend scheduler grants."""

import pytest
import torch
from threadpoolctl import threadpool_info

import fedkin
from fedkin.core import threads
from fedkin.server.rounds import Rounds


@pytest.fixture
def machine(monkeypatch):
    def having(cores, share):
        torch.set_num_threads(cores)
        monkeypatch.setattr(threads, "_share_given", share)

    monkeypatch.delenv("OMP_NUM_THREADS")
    threads._free_cores.cache_clear()
    yield having
    threads._free_cores.cache_clear()
    torch.set_num_threads(1)


@pytest.mark.parametrize(
    ("cores", "busy", "expected"), [(2, 0, 2), (2, 1, 1), (2, 5, 1), (16, 5, 12), (4, 40, 1)]
)
def test_it_takes_as_many_as_get_a_core_and_then_gives_way(machine, cores, busy, expected):
    machine(cores, lambda own: min(1, cores / (own + busy)))
    with pytest.raises(KeyError), threads.on_free_cores():
        inside = torch.get_num_threads(), max(pool["num_threads"] for pool in threadpool_info())
        raise KeyError
    assert inside == (expected, expected)
    assert torch.get_num_threads() == cores


def test_a_containers_quota_is_used_in_full(machine):
    machine(16, lambda own: min(1, 4 / own))
    with threads.on_free_cores():
        assert torch.get_num_threads() == 4


def test_a_moments_work_elsewhere_changes_nothing(machine):
    shares = iter([0.5, 0.6, 0.99])
    machine(2, lambda own: next(shares))
    with threads.on_free_cores():
        assert torch.get_num_threads() == 2


def test_a_number_that_the_user_fixed_stays(machine, monkeypatch):
    machine(2, lambda own: 0.1)
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    with threads.on_free_cores():
        assert torch.get_num_threads() == 2


def test_a_run_on_a_busy_machine_trains_on_one_thread(machine, monkeypatch):
    machine(2, lambda own: 0.3)
    seen, step = [], Rounds.step
    monkeypatch.setattr(
        Rounds, "step", lambda own: seen.append(torch.get_num_threads()) or step(own)
    )
    sites = fedkin.split(fedkin.load("digits"), sites=2)
    fedkin.train(fedkin.FedAvg(), sites, model="linear", rounds=1, progress=False)
    assert set(seen) == {1}
