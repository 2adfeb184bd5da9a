import importlib
import sys

import pytest

import fedkin
from fedkin.comparison.plan import choices, plan

JOB = """\
data.source = "digits"
split.sites = 2
personalize = { method = "fedavg", rounds = 3, lr = 0.1 }
"""
MINE = """\
import fedkin

class Mine(fedkin.FedAvg):
    name = "Mine"
    momentum: float = {}
"""


@pytest.fixture
def compare(tmp_path, monkeypatch):
    (tmp_path / "job.toml").write_text(JOB)
    (tmp_path / "own_method.py").write_text(MINE.format("0.0"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def means(methods, **options):
        arguments = tmp_path / "job.toml", methods, tmp_path / "table"
        comparison = fedkin.compare(*arguments, seeds=1, progress=False, **options)
        assert not comparison.failures
        return {row["method"]: row["mean"] for row in comparison.rows}

    yield means
    sys.modules.pop("own_method", None)


def test_your_own_method_has_a_table_of_its_own(compare):
    methods = ["fedavg", "own_method:Mine"]
    means = compare(methods, overrides={"personalize.mine.lr": 1e-6})
    assert means["own_method:Mine"] < 30 < 60 < means["fedavg"]
    for key in ("personalize.mine.rl", "personalize.mien.lr"):
        with pytest.raises(fedkin.InputError, match="There is no setting"):
            compare(methods, overrides={key: 1})


def test_methods_may_be_objects(compare):
    class Local(fedkin.FedAvg):
        pass

    means = compare([fedkin.FedAvg(lr=1e-6), fedkin.FedAvg(lr=0.1), Local()])
    assert list(means) == ["fedavg lr=1e-06", "fedavg lr=0.1", "Local"]
    assert means["fedavg lr=1e-06"] < 30 < means["fedavg lr=0.1"] == means["Local"]
    assert (
        compare([fedkin.FedAvg(lr=1e-6)], overrides={"personalize.fedavg.lr": 0.1})["fedavg"] > 60
    )
    with pytest.raises(fedkin.InputError, match="top level of a file"):
        compare([Local()], jobs=2)
    with pytest.raises(fedkin.InputError, match="objects such as"):
        compare([Local])


def test_edited_code_is_a_new_run_and_a_new_comment_is_not(compare, tmp_path):
    def runs_after(text):
        (tmp_path / "own_method.py").write_text(text)
        sys.modules.pop("own_method", None)
        importlib.invalidate_caches()
        compare(["own_method:Mine"])
        return len(list(tmp_path.glob("table/runs/*")))

    first = MINE.format("0.0")
    assert runs_after(first) == runs_after(f"# A note.\n{first}") == 1
    assert runs_after(f"{first}    def round(self, *given): return super().round(*given)\n") == 2


def test_your_method_may_share_its_name_and_its_files_with_a_built_in_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scaffold.py").write_text(
        "import fedkin\nclass Own(fedkin.FedAvg):\n    name = 'scaffold'\n    mu: float = 0\n"
    )
    (tmp_path / "job.toml").write_text("data.source = 'digits'\npersonalize.scaffold.mu = 2")
    chosen = choices(["fedavg", "scaffold:Own"], jobs=1)
    entries = plan("job.toml", chosen, None, {}, {}, tmp_path / "out")
    assert entries[1].run.config.personalize.method.mu == 2
