"""Reading texts from a column and from files, and what `init` makes of them."""

import tomllib

import numpy as np
import pytest

import fedkin
from fedkin.core.text_rows import LONGEST, as_rows, as_texts
from fedkin.data.readers.options import ReadOptions
from fedkin.data.readers.paths import read_paths
from fedkin.data.readers.sources import read_sites
from fedkin.errors import InputError
from fedkin.models import hub
from fedkin.planning import texts as planning
from notes import SITES, notes, save_sentence_encoder, write_files, write_rows

AWKWARD = [
    "[deleted]",
    'She said "no"; twice | then,\n\nshe left\ttoo',
    "NA",
    "3.50",
    "नमस्ते दुनिया 🙂",
    "今日は頭が痛い",
    "مرحبا بالعالم",
    "# a heading",
]


def read(path, **options):
    [records] = read_paths([path], path, ReadOptions(**options))
    return records


def texts_of(records):
    return records.store.texts.take(records.rows).to_pylist()


def reasons(records):
    return " ".join(map(str, records.findings))


@pytest.mark.parametrize("delimiter", ",;\t")
def test_cells_are_kept_as_they_were_written(tmp_path, delimiter):
    rows = [{"Note": text, "label": "", "age": 30 + at} for at, text in enumerate(AWKWARD)]
    records = read(write_rows(tmp_path / "a.csv", rows, delimiter=delimiter), text="note")
    assert texts_of(records) == as_texts(as_rows(texts_of(records))) == AWKWARD
    assert not records.store.cells
    assert records.details.cells("age").numbers.tolist() == list(range(30, 38))
    alone = write_rows(tmp_path / "b.csv", [{"note": text} for text in AWKWARD])
    assert texts_of(read(alone, text="note")) == AWKWARD


def test_accents_saved_as_separate_characters_give_the_same_text(tmp_path):
    path = write_rows(tmp_path / "a.csv", [{"note": "fie\u0300vre e\u0301leve\u0301e"}])
    assert texts_of(read(path, text="note")) == ["fi\u00e8vre \u00e9lev\u00e9e"]


def test_empty_and_overlong_texts_are_told(tmp_path):
    long = "a" + "é" * LONGEST
    rows = [{"note": text, "label": "x"} for text in ("fine", "  ", long)]
    records = read(write_rows(tmp_path / "a.csv", rows), text="note")
    assert records.labels == ["x", None, "x"]
    assert texts_of(records) == ["fine", "", long[: LONGEST // 2]]
    assert "(a.csv, row 3): the text is empty" in reasons(records)
    assert "(a.csv, row 4): only the first 16,384 bytes" in reasons(records)


@pytest.mark.parametrize(("text", "cause"), [("notes", "no column 'notes'"), ("label", "also the")])
def test_the_column_must_be_there_and_free(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(write_rows(tmp_path / "a.csv", notes(0)), text=text)


def test_files_give_what_a_column_gives(tmp_path):
    rows = [*notes(0, 6), {"note": "two\r\nlines, naïve", "label": ""}]
    folder = write_files(tmp_path / "site", rows)
    write_files(folder / "test", tested := notes(1, 2))
    (folder / "README.txt").write_text("Not an example.")
    (folder / "heart/broken.txt").write_bytes(bytes(range(8)) * 9)
    records = read(folder)
    table = read(write_rows(tmp_path / "a.csv", rows + tested), text="note")
    found, expected = ({*zip(texts_of(r), r.labels, strict=True)} for r in (records, table))
    assert found == expected
    assert records.parts.count("test") == 2
    assert list(records.skipped) == ["heart/broken.txt"]


def test_a_labels_file_names_texts(tmp_path):
    rows = notes(0, 4)
    for at, row in enumerate(rows):
        (tmp_path / f"{at}.txt").write_text(row["note"], encoding="utf-16")
    listed = [{"file": f"{at}.txt", "label": rows[at]["label"], "age": at} for at in range(3)]
    write_rows(tmp_path / "labels.csv", listed)
    records = read(tmp_path)
    found = zip(records.labels, records.details.text["age"].to_pylist(), strict=True)
    expected = [("heart", "0"), ("lung", "1"), ("heart", "2"), (None, "")]
    assert dict(zip(texts_of(records), found, strict=True)) == {
        row["note"]: own for row, own in zip(rows, expected, strict=True)
    }


@pytest.mark.parametrize(
    "names", [["table.txt", "notes.txt"], ["train.txt", "test.txt"], ["train/a.txt", "test/a.txt"]]
)
def test_tables_in_text_files_stay_tables(tmp_path, names):
    for name in names:
        write_rows(
            tmp_path / name, [{"age": at, "label": at % 2} for at in range(6)], delimiter="\t"
        )
    assert list(read(tmp_path).store.cells) == ["age"]


def test_copies_stay_on_one_side_and_brief_texts_need_not(tmp_path):
    for seed, site in enumerate(SITES):
        rows = notes(seed, 30)
        again = [row | {"note": row["note"].upper().replace(" ", "  ")} for row in rows]
        brief = [{"note": "chest pain", "label": "heart"}] * 20
        write_rows(tmp_path / f"{site}.csv", rows + again + brief)
    sites = fedkin.load_sites(tmp_path, text="note", test=0.3)
    trained, tested = (
        {" ".join(text.lower().split()) for text in as_texts(sites.inputs[sites.rows(part)])}
        for part in ("train", "test")
    )
    assert len(tested) > 15
    assert trained & tested == {"chest pain"}


def guessed(tmp_path, cells, others):
    rng = np.random.default_rng(0)
    rows = [
        {f"x{column}": rng.normal() for column in range(others)} | {"remark": cell, "label": at % 2}
        for at, cell in enumerate(cells)
    ]
    write_rows(tmp_path / "a.csv", rows)
    return planning.guess_text(read_sites(tmp_path, ReadOptions()), ReadOptions())


def of_length(words, count=40):
    return [row["note"] for row in notes(0, count, words)]


@pytest.mark.parametrize(
    ("cells", "others", "expected"),
    [
        (of_length(4), 0, "remark"),
        (of_length(12), 2, "remark"),
        (of_length(40), 9, "remark"),
        ([f"今日は朝から頭がとても痛くて熱も{at}度あります" for at in range(40)], 1, "remark"),
        (of_length(4), 2, None),
        (of_length(12), 9, None),
        ([*of_length(40, 10), *[""] * 30], 2, None),
        (of_length(12, 4) * 10, 2, None),
        ([f"/data/scans/of/a/patient/{at}/image.dcm" for at in range(40)], 0, None),
    ],
)
def test_only_prose_makes_a_table_one_of_texts(tmp_path, cells, others, expected):
    assert guessed(tmp_path, cells, others) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The café's printer jams when it is cold.", False),
        ("pump leaks oil, bearing hot", False),
        ("Der Drucker ist seit Montag defekt.", True),
        ("La impresora no funciona desde el lunes.", True),
        ("Printer tidak bisa dipakai", True),
        ("Принтер сломался", True),
        ("打印机坏了", True),
    ],
)
def test_other_languages_are_noticed(text, expected):
    assert planning.need_other_languages([text] * 2 + ["It is in English."] * 8) == expected


@pytest.mark.parametrize("is_mixed", [False, True])
def test_init_chooses_by_language_and_says_how_to_fetch(tmp_path, monkeypatch, is_mixed):
    german = [row | {"note": f"Das ist nicht gut, und ich {at}"} for at, row in enumerate(notes(1))]
    write_rows(tmp_path / "sites/a.csv", notes(0))
    write_files(tmp_path / "sites/b", german if is_mixed else notes(1))
    wanted = planning.MULTILINGUAL if is_mixed else planning.ENGLISH
    monkeypatch.setattr(hub, "is_within_reach", lambda name: False)
    with pytest.raises(InputError, match=f"hf download {wanted} --local-dir"):
        fedkin.init(tmp_path / "sites", tmp_path / "job.toml")

    save_sentence_encoder(tmp_path / "encoder")
    monkeypatch.setattr(hub, "is_within_reach", lambda name: True)
    monkeypatch.setattr(hub, "fetch", lambda *_: tmp_path / "encoder/model.safetensors")
    config = tomllib.loads(fedkin.init(tmp_path / "sites", tmp_path / "job.toml").read_text())
    assert (config["data"]["text"], config["model"]["weights"]) == ("note", wanted)


def test_too_many_texts_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("fedkin.data.modalities.text.MOST_TEXTS", 39)
    write_rows(tmp_path / "a.csv", notes(0))
    with pytest.raises(InputError, match="40 texts, and the limit is 39"):
        fedkin.load_sites(tmp_path, text="note")
