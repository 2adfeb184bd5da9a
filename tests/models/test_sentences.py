"""Sentence vectors, against `transformers` run on one text at a time."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.nn.functional import normalize

from fedkin import Augment, Model
from fedkin.core import Weights
from fedkin.core.state import from_bytes, to_bytes
from fedkin.core.text_rows import SHAPE, as_rows, as_texts
from fedkin.data.modalities.text import Text
from fedkin.errors import InputError
from fedkin.models.adapted import feature_depths, last_depth_of
from fedkin.models.sentences import SentenceEncoder
from fedkin.models.trained import Standardize, Trained
from fedkin.models.words import WIDTH, hashed_words
from fedkin.runs.features import Features
from notes import notes, save_sentence_encoder

TEXTS = ["Chest PULSE today", "cough", "the nurse reports a wheeze since monday, and 雪"]
MEAN = {"pooling_mode_mean_tokens": True}
PROMPT = {"prompts": {"query": "query: ", "other": "x"}, "default_prompt_name": "query"}


def built(folder, **settings):
    return Model(weights=str(folder), **settings).build(SHAPE).eval().requires_grad_(False)


@torch.no_grad()
def tokens_of(network, tokenizer, text):
    return network(input_ids=torch.tensor([tokenizer(text)["input_ids"]])).last_hidden_state[0]


def assert_gives(folder, expected, texts=TEXTS):
    actual = built(folder)(as_rows(texts))
    torch.testing.assert_close(actual, torch.stack(list(expected)), rtol=1e-4, atol=1e-5)


def weighted(tokens):
    places = torch.arange(1.0, len(tokens) + 1)
    return places @ tokens / places.sum()


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        (MEAN, lambda t: t.mean(0)),
        ({"pooling_mode_cls_token": True}, lambda t: t[0]),
        ({"pooling_mode_max_tokens": True}, lambda t: t.amax(0)),
        ({"pooling_mode_mean_sqrt_len_tokens": True}, lambda t: t.sum(0) / len(t) ** 0.5),
        ({"pooling_mode_weightedmean_tokens": True}, weighted),
        ({"pooling_mode_lasttoken": True}, lambda t: t[-1]),
        (MEAN | {"pooling_mode_cls_token": True}, lambda t: torch.cat([t[0], t.mean(0)])),
        ({"pooling_mode": ["mean", "cls"]}, lambda t: torch.cat([t.mean(0), t[0]])),
        ({"pooling_mode": "max"}, lambda t: t.amax(0)),
    ],
)
def test_tokens_are_pooled_as_the_files_say(tmp_path, pooling, pool):
    saved = save_sentence_encoder(tmp_path, pooling=pooling, steps=())
    assert_gives(tmp_path, (pool(tokens_of(*saved, text)) for text in TEXTS))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("bert", {}),
        ("distilbert", {"hidden_dim": 16}),
        ("xlm-roberta", {}),
        ("mpnet", {}),
        ("t5", {"d_kv": 4, "d_ff": 8}),
        ("qwen3", {"num_key_value_heads": 1, "head_dim": 8, "rope_theta": 3.0}),
    ],
)
def test_a_plain_language_model_gets_the_mean(tmp_path, kind, settings):
    saved = save_sentence_encoder(tmp_path, kind, **settings)
    if "rope_theta" in settings:  # as earlier versions of the library saved it
        config = json.loads((tmp_path / "config.json").read_text())
        assert config.pop("rope_parameters")["rope_theta"] == 3
        (tmp_path / "config.json").write_text(json.dumps(config | settings))
    assert_gives(tmp_path, (tokens_of(*saved, text).mean(0) for text in TEXTS))
    assert built(tmp_path)(as_rows(["cough " * 600])).isfinite().all()  # past its positions


@pytest.mark.parametrize(("includes", "first"), [(True, 0), (False, 3)])
def test_a_default_prompt_comes_first(tmp_path, includes, first):
    files = {"config_sentence_transformers.json": PROMPT}
    saved = save_sentence_encoder(
        tmp_path, pooling=MEAN | {"include_prompt": includes}, files=files
    )
    pooled = (tokens_of(*saved, f"query: {text}")[first:].mean(0) for text in TEXTS)
    assert_gives(tmp_path, (normalize(each, dim=0) for each in pooled))


def test_a_dense_layer_follows_the_pooling(tmp_path):
    dense = {"in_features": 32, "out_features": 5, "activation_function": "torch.nn.Tanh"}
    saved = save_sentence_encoder(
        tmp_path, pooling=MEAN, steps=("Dense", "Normalize"), files={"2_Dense/config.json": dense}
    )
    weight, bias = torch.linspace(-1, 1, 160).view(5, 32).sin(), torch.linspace(0, 1, 5)
    tensors = {"linear.weight": weight, "linear.bias": bias}
    safetensors.torch.save_file(tensors, tmp_path / "2_Dense/model.safetensors")
    pooled = (tokens_of(*saved, text).mean(0) for text in TEXTS)
    assert_gives(tmp_path, (normalize((weight @ own + bias).tanh(), dim=0) for own in pooled))
    assert not built(tmp_path)(as_rows([""])).any()


@pytest.mark.parametrize(("prompt", "room"), [("", 6), ("query: ", 4)])
def test_a_long_text_is_averaged_over_its_windows(tmp_path, prompt, room):
    files = {"sentence_bert_config.json": {"max_seq_length": 8}}
    files |= {"config_sentence_transformers.json": PROMPT} if prompt else {}
    saved = save_sentence_encoder(tmp_path, pooling=MEAN, files=files)
    words = notes(0, words=15)[0]["note"].split()
    windows = [prompt + " ".join(words[at : at + room]) for at in range(0, 15, room)]
    every_token = torch.cat([tokens_of(*saved, window) for window in windows])
    assert_gives(tmp_path, [normalize(every_token.mean(0), dim=0)], [" ".join(words)])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"steps": ("LSTM",)}, "lists Transformer, Pooling, LSTM"),
        ({"pooling": {"pooling_mode": "median"}}, "cannot be used"),
        ({"auto_map": {"AutoModel": "code.Model"}}, "code of its own"),
        ({"files": {"config_sentence_transformers.json": {"truncate_dim": 4}}}, "truncate_dim"),
        ({"files": {"sentence_bert_config.json": {"model_args": {"a": 1}}}}, "model_args"),
        (
            {
                "steps": ("Dense",),
                "files": {"2_Dense/config.json": {"in_features": 32, "out_features": 2}},
            },
            "no pickled checkpoint",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused(tmp_path, change, cause):
    save_sentence_encoder(tmp_path, **{"pooling": MEAN} | change)
    with pytest.raises(InputError, match=cause):
        built(tmp_path)


def test_texts_and_encoders_must_suit_each_other(tmp_path):
    save_sentence_encoder(tmp_path)
    with pytest.raises(InputError, match="need a published sentence encoder"):
        Model(name="mlp").build(SHAPE)
    with pytest.raises(InputError, match="reads texts"):
        Model(weights=str(tmp_path)).build((3, 8, 8))
    with pytest.raises(InputError, match=r"Remove model\.mean"):
        built(tmp_path, mean=(0.5,))
    (tmp_path / "tokenizer.json").unlink()
    (tmp_path / "vocab.txt").unlink(missing_ok=True)
    with pytest.raises(InputError, match=r"no tokenizer\.json"):
        built(tmp_path)


def test_the_digest_covers_the_tokenizer_and_the_pooling(tmp_path):
    def digest():
        return Model(weights=str(tmp_path)).completed().digest

    save_sentence_encoder(tmp_path, pooling=MEAN)
    found = [digest(), digest()]
    (tmp_path / "1_Pooling/config.json").write_text('{"pooling_mode": "cls"}')
    found.append(digest())
    file = tmp_path / "tokenizer.json"
    file.write_text(file.read_text().replace('"cough"', '"coughs"'))
    assert len({*found, digest()}) == 3


@pytest.fixture
def module(tmp_path):
    save_sentence_encoder(tmp_path / "encoder", pooling=MEAN)
    encoder = built(tmp_path / "encoder", pooling="depths")
    return Trained(encoder, Weights.of(encoder), Standardize.nothing()).module()


def test_features_are_the_vector_and_then_the_words(module):
    texts = [*TEXTS, ""]
    found = Features(module).of(as_rows(texts), np.arange(4))
    assert feature_depths(module.network, SHAPE) == [(32,), (WIDTH,)]
    assert last_depth_of(module, SHAPE) == slice(32)
    torch.testing.assert_close(found, module(as_rows(texts)))
    np.testing.assert_array_equal(found[:, 32:], hashed_words(texts))
    assert not found[3].any()


def test_a_vector_owes_nothing_to_its_company(module):
    texts = [notes(seed, 1, words)[0]["note"] for seed, words in enumerate([4, 5, 9, 30, 90] * 20)]
    together = module.network.sentences(texts)
    for at in (0, 3, 4, 97):
        alone = module.network.sentences(texts[at : at + 1])
        torch.testing.assert_close(alone[0], together[at], rtol=0, atol=1e-7)


def test_a_text_is_embedded_once(module, monkeypatch, tmp_path):
    monkeypatch.setenv("FEDKIN_CACHE", str(tmp_path / "cache"))
    seen, plain = [], SentenceEncoder.sentences
    monkeypatch.setattr(
        SentenceEncoder, "sentences", lambda own, texts: seen.extend(texts) or plain(own, texts)
    )
    first = Features(module).of(as_rows(TEXTS), np.array([0, 1, 0]))
    second = Features(module).of(as_rows(TEXTS), np.arange(3))
    assert sorted(seen) == sorted(TEXTS)
    assert torch.equal(first[:2], second[:2])


def test_a_view_is_a_span_with_its_own_words(module):
    rng, crop = np.random.default_rng(0), Augment(preset="text")
    for text in (" ".join(map(str, range(40))), "".join(map(chr, range(0x4E00, 0x4E40)))):
        views = {as_texts(Text().view_of(as_rows([text]), crop, rng))[0] for _ in range(9)}
        assert len(views) > 4
        assert all(view in text and len(view) > 0.4 * len(text) for view in views)
    text = "a b c d e f g h i j k l"
    [[view]] = Features(module).views(as_rows([text]), np.arange(1), crop, 1)
    spans = [text[start:end] for start in range(0, 13, 2) for end in range(start + 11, 24, 2)]
    assert (module(as_rows(spans)) - view).abs().amax(1).min() < 1e-5


def test_copies_share_the_vocabulary_and_are_stored_whole(tmp_path):
    save_sentence_encoder(tmp_path)
    model = Model(weights=str(tmp_path)).completed()
    given = Trained.given(model.build(SHAPE), Standardize.nothing())
    first, second = given.module(), given.module()
    tables = [own.network.shared_tensors[0] for own in (first, second)]
    assert tables[0].data_ptr() == tables[1].data_ptr()
    second.double()
    assert tables[0].dtype == torch.float32

    untrained = model.model_copy(update={"weights": None}).build(SHAPE)
    reopened = Trained.from_values(untrained, from_bytes(to_bytes(given.values()), "cpu"))
    assert torch.equal(reopened.module()(as_rows(TEXTS)), first(as_rows(TEXTS)))
