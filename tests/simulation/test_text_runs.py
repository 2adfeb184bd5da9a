"""A run on texts, from `init` to an export."""

import csv
import io
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import fedkin
from fedkin.config import read_config
from fedkin.errors import InputError
from fedkin.models.sentences import SentenceEncoder
from fedkin.models.words import WIDTH, hashed_words
from fedkin.planning.check import check
from notes import SITES, notes, save_sentence_encoder, write_files, write_job, write_rows
from pretend_gpu import pretend_gpu

NEW = [
    *notes(7, 6),
    {"note": "", "label": "lung"},
    {"note": "Cough,\n\nwheeze; 雪 " * 1200, "label": "lung"},
]
EXPORT_PYTHON = os.environ.get("EXPORT_PYTHON", sys.executable)
WITHOUT_FEDKIN = (
    "import runpy, sys; sys.modules.update(fedkin=None, torch=None, transformers=None); "
    "sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')"
)


def run(folder, out="run", **overrides):
    return fedkin.run(folder / "job.toml", folder / out, overrides=overrides, progress=False)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = write_job(tmp_path_factory.mktemp("texts"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDKIN_CACHE", str(folder / "cache"))
        (folder / "job.toml").unlink()
        fedkin.init(folder / "sites", folder / "job.toml", encoder=folder / "encoder")
        run(folder, **{"report.html": False})
    write_rows(folder / "new.csv", [row | {"ticket": f"t{at}"} for at, row in enumerate(NEW)])
    return folder


def test_a_run_with_noise_embeds_nothing_longer_than_the_sites_texts(tmp_path, monkeypatch):
    lengths, windows = [], SentenceEncoder.windows

    def noting(encoder, texts):
        lengths.extend(map(len, texts))
        return windows(encoder, texts)

    monkeypatch.setattr(SentenceEncoder, "windows", noting)
    run(write_job(tmp_path), **{"privacy.epsilon": 8, "report.html": False})
    longest = max(
        len(line) for path in tmp_path.glob("sites/*.csv") for line in path.read_text().splitlines()
    )
    assert 0 < max(lengths) < longest


def test_sites_with_the_same_few_brief_texts_are_no_copies(tmp_path):
    def in_brief(site, rows):
        return [row | {"note": f"{row['label']} pain"} for row in rows]

    assert run(write_job(tmp_path, in_brief), **{"report.html": False}).sites == sorted(SITES)


def predicted(finished, source, **options):
    return fedkin.predict(finished / "run", source, site="north", probabilities=True, **options)


def chances(rows):
    return [row["probability:lung"] for row in rows]


def test_a_table_a_folder_a_file_and_a_list_get_the_same_answers(finished, tmp_path, caplog):
    rows = predicted(finished, finished / "new.csv", keep="ticket")
    assert [row["ticket"] for row in rows] == [f"t{at}" for at in range(len(NEW))]
    assert [row["label"] for row in rows[:6]] == [row["label"] for row in NEW[:6]]
    assert "the text is empty" in caplog.text and "only the first 16,384 bytes" in caplog.text
    expected = pytest.approx(chances(rows), abs=1e-5)
    assert chances(predicted(finished, [row["note"] for row in NEW])) == expected

    folder = write_files(tmp_path / "new", [row | {"label": ""} for row in NEW])
    from_files = predicted(finished, folder)
    assert from_files[0]["item"] == "unlabeled/0.txt"
    assert chances(from_files) == expected
    [alone] = predicted(finished, folder / "unlabeled/1.txt")
    assert (alone["item"], chances([alone])) == ("1.txt", pytest.approx(chances(rows[1:2])))
    (tmp_path / "one").mkdir()
    (folder / "unlabeled/1.txt").rename(tmp_path / "one/note.txt")
    assert predicted(finished, tmp_path / "one") == [alone | {"item": "note.txt"}]


def test_an_empty_text_gets_no_answer_and_has_no_say_in_its_group(finished, tmp_path):
    texts = [("a", ""), ("a", NEW[0]["note"]), ("a", " "), ("b", "")]
    table = write_rows(tmp_path / "new.csv", [{"ward": ward, "note": note} for ward, note in texts])
    empty, written, _, _ = predicted(finished, table, flags=True, keep="ward")
    told = {name: cell for name, cell in empty.items() if cell is not None}
    assert told == {"item": "1", "flag": "unfamiliar", "ward": "a"}
    first, second = predicted(finished, table, flags=True, keep="ward", per="ward")
    assert first == pytest.approx(written | {"item": "a"}, abs=1e-5)
    assert second == empty | {"item": "b", "ward": "b"}


def test_an_estimator_refuses_an_empty_text(finished):
    estimator = fedkin.open_run(finished / "run").estimator("north")
    texts = [row["note"] for row in NEW[:6]]
    assert list(estimator.predict(texts)) == [row["label"] for row in NEW[:6]]
    for answer in (estimator.predict, estimator.predict_proba):
        with pytest.raises(InputError, match="empty in '2', '4' "):
            answer([texts[0], "", texts[1], " "])


def test_texts_are_scored_suggested_and_embedded(finished, tmp_path):
    scores = fedkin.score(finished / "run", write_files(tmp_path / "new", notes(8)), site="east")
    assert scores["test"] == 40 and scores["balanced_accuracy"] > 90
    some = [row | {"label": ""} if at > 30 else row for at, row in enumerate(notes(9))]
    some.append({"note": "", "label": "lung"})
    pool = write_rows(tmp_path / "pool.csv", some)
    items = [row["item"] for row in fedkin.suggest(finished / "run", pool, site="east", count=20)]
    assert sorted(items) == list(map(str, range(32, 41)))
    _, features = fedkin.embed(finished / "run", pool)
    np.testing.assert_allclose(features[:, 32:], hashed_words([row["note"] for row in some]))


def test_a_late_site_joins_with_files(finished, tmp_path):
    late = write_files(tmp_path / "west", notes(10, 30))
    fedkin.join(finished / "run", late, site="west", progress=False)
    answers = fedkin.predict(finished / "run", finished / "new.csv", site="west")
    assert [row["label"] for row in answers[:6]] == [row["label"] for row in NEW[:6]]


def test_check_describes_texts(finished):
    text = "\n".join(check(read_config(finished / "job.toml", {"precision": "float64"})))
    assert "3 sites, texts, 2 classes" in text and "embedding what is not yet cached" in text


def test_an_export_agrees_without_fedkin(finished, tmp_path):
    fedkin.export(finished / "run", tmp_path / "exported", site="north")
    expected = predicted(finished, finished / "new.csv")
    folder = write_files(tmp_path / "new", [row | {"label": ""} for row in NEW])
    for source in (finished / "new.csv", folder):
        command = [EXPORT_PYTHON, "-c", WITHOUT_FEDKIN, tmp_path / "exported/predict.py", source]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        assert "Only the first 16,384 bytes" in done.stderr
        rows = list(csv.DictReader(io.StringIO(done.stdout)))
        assert [row["label"] or None for row in rows] == [row["label"] for row in expected]
        confidences = [float(row["confidence"]) if row["confidence"] else None for row in rows]
        assert confidences == pytest.approx([row["confidence"] for row in expected], abs=1e-4)


def test_copies_do_not_flatter_the_score(tmp_path):
    def copied(site, rows):
        labels = np.random.default_rng(len(site)).permutation([row["label"] for row in rows])
        rows = [row | {"label": label} for row, label in zip(rows, labels, strict=True)]
        return rows + [row | {"note": row["note"].title()} for row in rows] + rows

    scores = run(write_job(tmp_path, copied)).scores()
    assert np.mean([row["balanced_accuracy"] for row in scores]) < 70


def test_a_number_is_predicted_from_the_sentence_vector_alone(tmp_path):
    def numbers(site, rows):
        return [r | {"label": 10 * (r["label"] == "lung") + at / 50} for at, r in enumerate(rows)]

    result = run(write_job(tmp_path, numbers), **{"data.task": "number", "privacy.exact": True})
    assert fedkin.embed(tmp_path / "run", tmp_path / "sites/east.csv")[1].shape == (40, 32)
    values = [
        row["value"] for row in fedkin.predict(result, tmp_path / "sites/east.csv", site="east")
    ]
    assert np.mean(values[1::2]) - np.mean(values[::2]) > 5


def test_texts_without_labels_are_suggested_and_then_learnt_from(tmp_path):
    save_sentence_encoder(tmp_path / "encoder")
    for seed, site in enumerate(SITES):
        write_files(tmp_path / "sites" / site, [row | {"label": ""} for row in notes(seed)])
    fedkin.init(tmp_path / "sites", tmp_path / "job.toml", encoder=tmp_path / "encoder")
    run(tmp_path, **{"report.html": False})
    found = fedkin.suggest(tmp_path / "run", tmp_path / "sites/east", site="east", count=3)
    assert len({row["item"] for row in found}) == 3

    for seed, site in enumerate(SITES):
        write_files(tmp_path / "sites" / site, notes(10 + seed, 20))
    labeled = {"personalize.method": "auto", "report.html": False}
    child = fedkin.run(
        tmp_path / "job.toml", tmp_path / "child", parent=tmp_path / "run", overrides=labeled
    )
    assert child.report["personalize"]["balanced_accuracy"] > 80
    assert fedkin.embed(tmp_path / "child", ["cough"])[1].shape[1] > WIDTH


def test_one_table_is_dealt_into_sites_by_a_column(tmp_path):
    write_job(tmp_path)
    rows = [row | {"ward": site} for seed, site in enumerate(SITES) for row in notes(seed)]
    data = fedkin.load(write_rows(tmp_path / "all.csv", rows), text="note")
    sites = fedkin.split(data, by=fedkin.Column(column="ward"))
    result = fedkin.train(
        fedkin.Auto(), sites, model=fedkin.Model(weights=str(tmp_path / "encoder"))
    )
    assert result.sites == list(SITES)


def test_the_encoder_is_never_trained(tmp_path):
    with pytest.raises(InputError, match="stays frozen"):
        run(write_job(tmp_path), **{"personalize.train_encoder": True})


def test_only_the_heads_are_given_words(tmp_path):
    with pytest.raises(InputError, match="would not keep the texts' hashed words"):
        run(write_job(tmp_path), **{"personalize.method": "fedavg", "model.pooling": "depths"})


def test_a_gpu_gives_the_same_models(finished):
    with pretend_gpu():
        on_gpu = run(finished, "on-gpu", **{"report.html": False})
    heads = (
        own.model("east").head.state_dict() for own in (on_gpu, fedkin.open_run(finished / "run"))
    )
    torch.testing.assert_close(*heads, rtol=1e-2, atol=1e-2)
