"""A table's other columns beside its text."""

import numpy as np
import pytest
from lesions import assert_script_agrees

import fedkin
from fedkin.config import read_config
from fedkin.errors import InputError
from notes import SITES, notes, save_sentence_encoder, write_rows


def visits(seed, count=40):
    """The text tells the topic. Only the other columns tell the stay, and whether it is urgent."""
    rng, rows = np.random.default_rng(seed), notes(seed, count)
    for at, row in enumerate(rows):
        ward, age = rng.choice(["day", "acute"]), round(rng.normal(60, 9), 1)
        row |= {
            "topic": row.pop("label"),
            "topic code": at % 2,
            "ward": ward,
            "age": -999 if at % 13 == 5 else age,
            "visit id": 1000 * seed + at,
            "seen": f"2024-03-{1 + at % 28:02}",
            "clinic": f"clinic {seed}",
            "bed": rng.choice(["left", "right"]),
        }
        row["tags"] = row["topic"] + "|urgent" * bool(ward == "acute")
        row["stay"] = round(20 + 9 * (ward == "acute") + rng.normal(), 2)
    return rows


def started(folder, label, **given):
    for seed, site in enumerate(SITES):
        others = {"topic", "tags", "stay"} - {label}
        rows = [{name: row[name] for name in row if name not in others} for row in visits(seed)]
        write_rows(folder / "sites" / f"{site}.csv", rows)
    save_sentence_encoder(folder / "encoder", pooling={"pooling_mode_mean_tokens": True})
    overrides = {"data.ignore": ["bed"], "data.text": "note", "evaluate.baselines": False}
    given |= {"encoder": folder / "encoder", "label": label, "overrides": overrides}
    return fedkin.init(folder / "sites", folder / "job.toml", **given)


@pytest.mark.parametrize(("given", "expected"), [(None, ("ward", "age")), ("", ())])
def test_init_names_the_usable_columns_unless_it_is_told(tmp_path, given, expected):
    data = read_config(started(tmp_path, "topic", covariates=given), {}).data
    assert data.covariates == expected
    assert (data.recode or {}) == ({"age": {"-999": ""}} if expected else {})


@pytest.mark.mostly_slow(every=2)
@pytest.mark.parametrize("label", ["tags", "stay"])
def test_they_serve_several_labels_and_a_number_up_to_the_export(tmp_path, label):
    run = fedkin.run(started(tmp_path, label), progress=False)
    new = write_rows(tmp_path / "new.csv", rows := visits(9, 20))
    answers = fedkin.predict(run, new, site="north", progress=False)
    if label == "tags":
        found = ["urgent" in row["label"] for row in answers]
        assert found == [row["ward"] == "acute" for row in rows]
    else:
        assert fedkin.score(run, new, site="north", progress=False)["rmse"] < 2
        assert run.report["personalize"]["rmse"] < 2 < run.report["covariates"]["without"]["rmse"]
    lacking = write_rows(tmp_path / "bare.csv", [{"note": "chest", "age": 3}])
    with pytest.raises(InputError, match=r"has no column .*'ward'"):
        fedkin.predict(run, lacking, site="north")

    pytest.importorskip("onnxruntime")
    fedkin.export(run, tmp_path / "export", site="north")
    assert_script_agrees(tmp_path / "export", [new], answers)
