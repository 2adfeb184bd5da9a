import json
import shutil
import sys
import tomllib

import pytest

from files import FOLDERS_JOB, as_text, picture, plant_rows, save, write_clinics, write_plants

QUICK = [
    "--set",
    "pretrain.rounds=2",
    "--set",
    "pretrain.local_steps=1",
    "--set",
    "personalize.rounds=2",
    "--set",
    "report.html=false",
]


@pytest.mark.mostly_slow(every=2)
@pytest.mark.parametrize(
    ("write", "expected"),
    [(write_clinics, {"size": 10}), (write_plants, {"label": "fault"})],
    ids=["images", "tables"],
)
def test_init_writes_a_config_that_runs_from_anywhere(command, tmp_path, write, expected):
    write(tmp_path / 'my "sites"')
    assert command("init", 'my "sites"', "--out", "configs/first.toml")[0] == 0
    text = (tmp_path / "configs/first.toml").read_text("utf-8")
    assert tomllib.loads(text)["data"] == {"sites": '../my "sites"', "task": "classes"} | expected
    assert command("run", "configs/first.toml", "--out", "run", *QUICK)[0] == 0
    status, _, err = command("init", 'my "sites"', "--out", "configs/first.toml")
    assert status == 2 and "exists" in err


def test_init_announces_a_guess_of_the_label_column_and_asks_if_in_doubt(command, tmp_path):
    def write(*extra):
        header, *rows = plant_rows(0)
        more = ([n // 2, *row, *(row[3] for _ in extra)] for n, row in enumerate(rows))
        text = as_text([["Patient ID", *header[:3], "grade", *extra], *more])
        (tmp_path / "sites/a.csv").write_text(text, encoding="utf-8")

    (tmp_path / "sites").mkdir()
    write()
    assert "Took the column 'grade' as data.label" in command("init", "sites")[2]
    config = tomllib.loads((tmp_path / "fedkin.toml").read_text("utf-8"))
    assert config["data"] == {
        "sites": "sites",
        "label": "grade",
        "group": "Patient ID",
        "task": "classes",
    }
    write("stage")
    status, _, err = command("init", "sites", "--out", "other.toml")
    assert status == 2 and "--label: 'grade', 'stage'" in err
    assert command("init", "sites", "--out", "other.toml", "--label", "stage")[0] == 0


def test_init_leaves_out_personalization_without_labels(command, tmp_path):
    for number in range(4):
        save(tmp_path / f"sites/a/{number}.png", picture(number, channels=(3,)))
    assert command("init", "sites")[0] == 0
    config = tomllib.loads((tmp_path / "fedkin.toml").read_text("utf-8"))
    assert "personalize" not in config and config["augment"]["preset"] == "natural"


def test_check_shows_the_data_and_everything_that_the_run_then_releases(command, tmp_path):
    sites = write_clinics(tmp_path / "sites")
    shutil.copy(sites / "north/unlabeled/0.png", sites / "north/unlabeled/again.png")
    (sites / "south/bad.png").touch()
    (tmp_path / "own.toml").write_text(
        FOLDERS_JOB + 'privacy.epsilon = 2\nprivacy.scope = "matrices"'
    )
    before = set(tmp_path.rglob("*"))
    status, out, _ = command("check", "own.toml")
    assert status == 0 and set(tmp_path.rglob("*")) == before
    assert "north 16 9 0 3 0" in " ".join(out.split())
    for part in (
        "south/bad.png: the file is empty",
        "north/unlabeled/0.png = north/unlabeled/again.png",
        "time: about",
        "memory: about",
        "not covered",
    ):
        assert part in out

    command("run", "own.toml", "--out", "run")
    [north, _] = json.loads(command("audit", "run", "--json")[1])["sites"]
    planned = out[out.index("What will leave") :].splitlines()
    only_under_secure_sums = {
        "if contexts are looked for, a short random projection of one update or gradient (exact)"
    }
    sent = {f"{row['what']} ({row['protection']})" for row in north["releases"]}
    assert sent | only_under_secure_sums == {
        line.strip() for line in planned if line.startswith("    ")
    }


def test_a_missing_extra_gives_the_install_command(command, tmp_path, monkeypatch):
    (write_clinics(tmp_path / "sites") / "north/scan").write_bytes(bytes(128) + b"DICM")
    monkeypatch.setitem(sys.modules, "pydicom", None)
    status, _, err = command("init", "sites")
    assert status == 2 and "pip install 'fedkin[dicom]'" in err
