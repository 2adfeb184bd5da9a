import logging

import pytest
import tomli_w

import fedkin
from fedkin import methods, recipes
from fedkin.config import read_config

CLEAN = """\
# Données
seed = 3

[data]
source = "digits"

[pretrain]
method = "fedavg"
objective = "byol"
lr = 0.1
local_steps = 3

[pretrain.byol]
lr = 0.2
hidden = 9

[pretrain.fedema]
lr = 0.3
local_epochs = 2

[personalize]
method = "cgpfl"
contexts = 4

[personalize.local]
lr = 0.07
"""


@pytest.fixture
def read(tmp_path):
    def read(text=CLEAN, **overrides):
        path = tmp_path / "job.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_config(
            path, {key.replace("__", "."): value for key, value in overrides.items()}
        )

    return read


def test_toml_builds_the_same_objects_as_python(read):
    config = read()
    assert config.pretrain.method == fedkin.FedAvg(
        objective=fedkin.BYOL(hidden=9), lr=0.2, local_steps=3
    )
    assert config.personalize.method == fedkin.CGPFL(contexts=4)


def test_the_searchs_are_fedsc_and_auto(read):
    config = read('data.source = "digits"\n[pretrain]\n[personalize]\n')
    assert (config.pretrain.method, config.personalize.method) == (fedkin.FedSC(), fedkin.Auto())


def test_a_methods_table_outranks_its_objectives_and_set_outranks_both(read):
    fedema = read(pretrain__method="fedema").pretrain.method
    assert (fedema.lr, fedema.objective.hidden, fedema.workload(640)) == (0.3, 9, (20, 64))
    changed = read(pretrain__method="fedema", pretrain__lr=0.4, pretrain__local_steps=5)
    assert (changed.pretrain.method.lr, changed.pretrain.method.workload(640)) == (0.4, (5, 64))


def test_alone_gets_the_methods_gradient_budget_and_its_own_rate(read):
    alone = read(personalize__inner_steps=3, personalize__batch_size=7).personalize.alone()
    assert alone == fedkin.Local(lr=0.07, local_steps=30, batch_size=7)


def test_another_methods_settings_are_set_aside_with_a_note(read, caplog):
    with caplog.at_level(logging.INFO, "fedkin"):
        config = read(pretrain__method="fedsc", personalize__method="fedavg")
    assert config.pretrain.method.objective == fedkin.Spectral()
    assert "fedsc always uses spectral" in caplog.text
    assert "contexts: not used by fedavg" in caplog.text


@pytest.mark.parametrize("recipe", recipes.names())
def test_every_recipe_takes_every_method_and_reads_back_resolved(recipe, read):
    for stage, known in (("pretrain", methods.PRETRAIN), ("personalize", methods.PERSONALIZE)):
        for name in known:
            config = read_config(recipe, {f"{stage}.method": name})
            assert getattr(config, stage).method.name == name
            assert read(tomli_w.dumps(config.as_table())).as_table() == config.as_table()


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.upper(),
        CLEAN.replace("= 3", "= 3.0").replace("0.07", '"0.07"'),
    ],
    ids=["bom", "utf-16", "ansi", "crlf", "cr", "capitals", "number forms"],
)
def test_a_file_reads_the_same_however_it_was_saved(read, saved):
    assert read(saved).plan("").id == read().plan("").id


@pytest.mark.parametrize("label", ["a+AOk-b", "~{ab~}", "é", "złośliwy", "結果"])
def test_text_in_utf_8_is_never_taken_for_another_encoding(read, label):
    config = read(f'data = {{ source = "digits", label = "{label}" }}\n[personalize]\n')
    assert config.data.label == label


def test_a_guessed_encoding_is_announced(read, caplog):
    with caplog.at_level(logging.INFO, "fedkin"):
        read(CLEAN.encode("utf-8-sig"))
        assert "was read as" not in caplog.text
        read(CLEAN.encode("cp1252"))
    assert "job.toml is not UTF-8, and was read as" in caplog.text


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"personalize__contxts": 2}, "no setting 'personalize.contxts'. Did you mean 'contexts'"),
        ({"personalize__lambda": 2}, "Did you mean 'pull'"),
        ({"personalize__fedavg__pull": 2}, "no setting 'personalize.fedavg.pull'"),
        ({"personalise__rounds": 2}, "Did you mean 'personalize'"),
        ({"personalize__method": "cgfpl"}, "Did you mean 'cgpfl'"),
        ({"personalize__method": "nowhere:Method"}, "Cannot load 'nowhere:Method'"),
        ({"personalize__method": "fedkin:FedSC"}, "fedsc uses no labels"),
        (
            {"personalize__contexts": 0},
            "contexts = 0: it must be 'auto', or at least 1",
        ),
        ({"personalize__rounds": True}, "rounds = True: this setting is not a switch"),
        ({"personalize__rounds": 2.5}, "rounds = 2.5: it must be a whole number"),
        ({"personalize__lr": float("nan")}, "lr = nan"),
        ({"personalize__lr": 0.5}, "lr x pull is 6"),
        ({"personalize__local_steps": 1, "personalize__local_epochs": 1}, "not both"),
        ({"pretrain__participation": 20}, "participation = 20: it must be at most 1"),
        ({"report__html": "maybe"}, "html = 'maybe': it must be true or false"),
        ({"data__label": 3}, 'label = 3: it must be text in "quotes"'),
        ({"evaluate__semi_supervised": 0.1}, r"it must be a list in \[brackets\]"),
        ({"data__label": "caf\udce9"}, "'data.label' holds .* not plain text"),
        ({"data__ignore": ["a", b"b"]}, "'data.ignore' holds b'b'"),
        ({"data__source": "~\0"}, "'data.source' holds .* not plain text"),
        ({"model": {1: 2}}, "must be text, and 1 is not"),
        ({"model": "mlp"}, r"must be a section, written \[model\]"),
        ({"model__name": "resnet-18"}, "Did you mean 'resnet18'"),
        ({"split__by": "classes"}, "split.classes must be set"),
        ({"split__classes": 2}, "split.classes needs split.by"),
        ({"seed__x": 1}, "'seed' must be a section"),
        ({"device": "gpu"}, "not one of auto, cpu"),
    ],
)
def test_a_bad_setting_names_the_file_the_key_and_the_cause(read, overrides, message):
    with pytest.raises(fedkin.InputError, match=rf"job\.toml: .*{message}"):
        read(**overrides)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("0.07", "0,07"), "line 26.*a point in decimals"),
        (CLEAN.replace('"digits"', "\u201cdigits\u201d"), "line 5.*straight"),
        (CLEAN.replace('"digits"', '"C:\\Users\\me"'), "Windows path"),
        (CLEAN + "LR = 1\n", "set twice"),
        ("[data]\nsource = 'digits'", "nothing to run"),
        ("#" * (2 << 20), "over 1 MB"),
    ],
    ids=range(6),
)
def test_a_malformed_file_is_explained(read, text, message):
    with pytest.raises(fedkin.InputError, match=message):
        read(text)


def test_paths_are_relative_to_the_file_but_to_the_shell_when_set(read, tmp_path, monkeypatch):
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert read(CLEAN.replace('"digits"', r"'my\pets'")).data.source == str(tmp_path / "my/pets")
    assert read(data__source="my/pets").data.source == str(tmp_path / "elsewhere/my/pets")


def test_a_config_of_a_later_format_is_refused(read):
    with pytest.raises(fedkin.InputError, match="Upgrade"):
        read("format = 99\n" + CLEAN)
