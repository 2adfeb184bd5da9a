"""What a sentence encoder's own files say of how a text becomes a vector.

The layout is that of sentence-transformers (Reimers and Gurevych, EMNLP 2019): modules.json lists a
network, a pooling, and any further steps. Without that file, the tokens are averaged.
"""

import hashlib
import json
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from fedkin.core.settings import Count, Settings
from fedkin.core.state import Values
from fedkin.errors import InputError

CONFIG, WEIGHTS = "config.json", "model.safetensors"
MODULES, NETWORK = "modules.json", "sentence_bert_config.json"
PROMPTS, TOKENIZER = "config_sentence_transformers.json", "tokenizer.json"
OF_TOKENIZER = ("tokenizer_config.json", "special_tokens_map.json", TOKENIZER)
VOCABULARIES = (
    *("vocab.txt", "vocab.json", "merges.txt", "added_tokens.json"),
    *("sentencepiece.bpe.model", "spiece.model", "spm.model", "tokenizer.model"),
)
Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
FLAGS: dict[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""How most files name the modes, in the order in which their vectors are joined."""
HONOURED: Values = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "processing_kwargs": {},
    "model_args": {},
    "config_args": {},
    "tokenizer_args": {},
    "tokenizer_name_or_path": None,
    "query_expansion": None,
}
"""Settings of the network's module that would change the vector, and the values that do not."""
MOST_TOKENS = 8192


class Dense(Settings):
    """A layer that follows the pooling."""

    folder: str
    inputs: Count
    outputs: Annotated[int, Field(ge=1, le=1 << 16)]
    bias: bool
    activation: Literal["Tanh", "Identity"]


class Recipe(Settings):
    """All that makes a sentence vector, beside the network and the weights."""

    window: Annotated[int, Field(ge=4, le=MOST_TOKENS)]
    """The most tokens that the network reads at once."""
    prompt: str
    unpooled: Annotated[int, Field(ge=0)]
    """The leading tokens that pooling passes over, if it leaves out the prompt."""
    modes: Annotated[tuple[Mode, ...], Field(min_length=1)]
    steps: tuple[Dense | Literal["normalize"], ...]
    padding: Annotated[int, Field(ge=0)]
    tokenizer_bytes: Annotated[int, Field(ge=1, le=1 << 28)]
    tokenizer_digest: str


class SavedTokenizer(NamedTuple):
    saved: bytes
    """The text of a tokenizer.json that neither pads nor truncates."""
    longest: int
    padding: int


def is_for_text(config: Values) -> bool:
    return "vocab_size" in config and not config.keys() & {"vision_config", "image_size"}


def wanted_in(folder: Path) -> Iterator[str]:
    """Names the files to fetch, which need not exist. Each may decide which come after it."""
    yield from (MODULES, *OF_TOKENIZER)
    if not (folder / TOKENIZER).exists():
        yield from VOCABULARIES
    if (folder / MODULES).exists():
        yield from (NETWORK, PROMPTS)
        for kind, own in _modules(folder):
            names = {"Pooling": [CONFIG], "Dense": [CONFIG, WEIGHTS]}.get(kind, [])
            yield from (f"{own}/{name}" for name in names)


def recipe_in(folder: Path) -> Recipe:
    """Raises ValueError for files that ask for what fedkin does not do."""
    pooling, steps = _pooling_and_steps(folder)
    network, general = _read(folder / NETWORK), _read(folder / PROMPTS)
    if odd := [name for name, usual in HONOURED.items() if (network.get(name) or usual) != usual]:
        raise ValueError(f"its {NETWORK} sets {odd[0]}, which fedkin does not follow")
    if general.get("model_type", "SentenceTransformer") != "SentenceTransformer":
        raise ValueError(f"it is a {general['model_type']}, which gives no vector for a text")
    if general.get("truncate_dim"):
        raise ValueError(f"its {PROMPTS} sets truncate_dim, which fedkin does not follow")
    prompt = general["prompts"][name] if (name := general.get("default_prompt_name")) else ""
    tokenizer, unpooled = tokenizer_in(folder), 0
    if prompt and not pooling.get("include_prompt", True):
        *leading, is_special = parsed(tokenizer.saved).encode(prompt).special_tokens_mask
        unpooled = len(leading) + (not is_special)
    modes = pooling.get("pooling_mode") or [FLAGS[flag] for flag in FLAGS if pooling.get(flag)]
    return Recipe(
        window=min(network.get("max_seq_length") or tokenizer.longest, MOST_TOKENS),
        prompt=prompt,
        unpooled=unpooled,
        modes=(modes,) if isinstance(modes, str) else tuple(modes or ["mean"]),
        steps=tuple(steps),
        padding=tokenizer.padding,
        tokenizer_bytes=len(tokenizer.saved),
        tokenizer_digest=hashlib.sha256(tokenizer.saved).hexdigest(),
    )


def tokenizer_in(folder: Path) -> SavedTokenizer:
    """Returns the tokenizer as `transformers` loads it."""
    files = [folder / name for name in (*OF_TOKENIZER, *VOCABULARIES) if (folder / name).exists()]
    if not any(file.name in (TOKENIZER, *VOCABULARIES) for file in files):
        raise ValueError(f"it has no {TOKENIZER} and no vocabulary")
    stamps = tuple((file.stat().st_mtime_ns, file.stat().st_size) for file in files)
    return _tokenizer(folder.absolute(), bool(_read(folder / NETWORK).get("do_lower_case")), stamps)


@lru_cache(maxsize=1)  # a large one takes seconds, and settings are completed many times
def _tokenizer(folder: Path, is_lowered: bool, stamps: object) -> SavedTokenizer:
    from tokenizers import normalizers
    from transformers import AutoTokenizer

    loaded: Any = AutoTokenizer.from_pretrained(
        folder, local_files_only=True, trust_remote_code=False
    )
    if not hasattr(loaded, "backend_tokenizer"):
        raise ValueError(f"its {type(loaded).__name__} is none that the library tokenizers runs")
    backend = loaded.backend_tokenizer
    backend.no_padding()
    backend.no_truncation()
    if is_lowered:
        own = [backend.normalizer] if backend.normalizer else []
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
    saved = backend.to_str().encode()
    return SavedTokenizer(saved, loaded.model_max_length, loaded.pad_token_id or 0)


@lru_cache(maxsize=1)
def parsed(saved: bytes) -> Any:
    from tokenizers import Tokenizer

    try:
        return Tokenizer.from_str(saved.decode())
    except Exception as error:  # the library raises no narrower one
        raise InputError(f"The encoder's tokenizer cannot be read: {error}") from error


def _pooling_and_steps(folder: Path) -> tuple[Values, list[Dense | Literal["normalize"]]]:
    if not (folder / MODULES).exists():
        return {}, []
    modules = _modules(folder)
    kinds = [kind for kind, _ in modules]
    is_usual = kinds[:2] == ["Transformer", "Pooling"] and modules[0][1] == "."
    if not (is_usual and set(kinds[2:]) <= {"Dense", "Normalize"}):
        raise ValueError(
            f"its {MODULES} lists {', '.join(kinds)[:200]}. fedkin follows a Transformer in the "
            "folder itself, its Pooling, and then any Dense and Normalize"
        )
    pooling = json.loads((folder / modules[1][1] / CONFIG).read_bytes())
    return pooling, [
        _dense(folder, own) if kind == "Dense" else "normalize" for kind, own in modules[2:]
    ]


def _modules(folder: Path) -> list[tuple[str, str]]:
    """Returns each module's class and folder. A class of another package keeps its whole name."""
    found = []
    for module in json.loads((folder / MODULES).read_bytes()):
        kind, own = str(module["type"]), PurePosixPath(module["path"])
        if own.is_absolute() or ".." in own.parts:
            raise ValueError(f"its {MODULES} names a folder outside its own")
        is_known = kind.startswith("sentence_transformers.")
        found.append((kind.rpartition(".")[2] if is_known else kind, str(own)))
    return found


def _dense(folder: Path, own: str) -> Dense:
    config = json.loads((folder / own / CONFIG).read_bytes())
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    reads = config.get("module_input_name", "sentence_embedding")
    is_plain = reads == "sentence_embedding" and not config.get("use_residual")
    if not (is_plain and activation in ("Tanh", "Identity")):
        raise ValueError(f"its {own} is no plain layer with Tanh or without an activation")
    if not (folder / own / WEIGHTS).exists():
        raise ValueError(f"its {own} has no {WEIGHTS}, and no pickled checkpoint is read")
    sizes = {"inputs": config["in_features"], "outputs": config["out_features"]}
    return Dense(folder=own, bias=config.get("bias", True), activation=activation, **sizes)


def _read(path: Path) -> Values:
    return dict(json.loads(path.read_bytes())) if path.exists() else {}
