"""A published sentence encoder, with a text's hashed words beside its vector."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedkin.core.text_rows import as_texts
from fedkin.models.huggingface import RECIPE, TransformersEncoder
from fedkin.models.pooling import Depth, Pooling
from fedkin.models.sentence_files import Dense, Mode, Recipe, parsed
from fedkin.models.windows import padded, windows_of
from fedkin.models.words import hashed_words

TOKENS_AT_ONCE = {"cpu": 512, "gpu": 8192}
SHORT = 64
"""Windows up to this length are padded to a multiple of 8 tokens, and longer ones to one of 16."""


class SentenceEncoder(TransformersEncoder):
    """Gives each of `core.text_rows` its sentence vector, and under "depths" its hashed words.

    A long text's windows are averaged, each by its length. The vector of an empty text is 0.
    The tokenizer is a tensor of bytes, so that it is stored, digested and sent with the weights.
    """

    tokenizer: Tensor

    def __init__(self, network: Any, architecture: str, pooling: Pooling) -> None:
        if hasattr(network, "pooler"):
            network.pooler = None  # a pretraining head, which sentence-transformers never reads
        super().__init__(network, architecture, pooling)
        network.get_input_embeddings().requires_grad_(False)
        self.has_words = pooling == "depths"
        self.recipe = Recipe(**json.loads(architecture)[RECIPE])
        self.register_buffer("tokenizer", torch.zeros(self.recipe.tokenizer_bytes).byte())
        self.steps = nn.Sequential(*map(_step, self.recipe.steps))
        self.window = min(self.recipe.window, _positions(network))
        self.pooled_width = network.config.hidden_size * len(self.recipe.modes)

    @property
    def shared_tensors(self) -> list[Tensor]:
        """The tokens' vectors, which are most of a multilingual encoder. See `Trained`."""
        return [self.network.get_input_embeddings().weight]

    def depths(self, rows: Tensor) -> list[Depth]:
        texts = as_texts(rows)
        return self.with_words(self.sentences(texts), texts)

    def with_words(self, vectors: Tensor, texts: Iterable[str]) -> list[Depth]:
        if not self.has_words:
            return [[vectors]]
        return [[vectors], [torch.from_numpy(hashed_words(list(texts))).to(vectors)]]

    def extra_repr(self) -> str:
        return self.architecture  # it names the cache of sentence vectors, which holds no words

    def sentences(self, texts: Sequence[str]) -> Tensor:
        """Returns the first depth. A batch's shape follows from each window's own length alone, so
        no other text has a say in how a vector is rounded."""
        by_text = self.windows(texts)
        windows = [window for own in by_text for window in own]
        by_length = defaultdict(list)
        for at, window in enumerate(windows):
            step = 8 if len(window) <= SHORT else 16
            by_length[min(self.window, step * math.ceil(len(window) / step))].append(at)
        like = next(self.network.parameters())
        pooled = like.new_zeros(len(windows), self.pooled_width)
        for length, places in by_length.items():
            size = max(1, TOKENS_AT_ONCE["cpu" if like.device.type == "cpu" else "gpu"] // length)
            for start in range(0, len(places), size):
                batch = places[start : start + size]
                filled = [windows[at] for at in batch + batch[:1] * (size - len(batch))]
                given = padded(filled, length, self.recipe.padding)
                tokens, mask = (torch.from_numpy(each).to(like.device) for each in given)
                pooled[batch] = self.of_windows(tokens, mask)[: len(batch)]
        counts, lengths = list(map(len, by_text)), like.new_tensor(list(map(len, windows)))
        with torch.autocast(like.device.type, enabled=False):
            return torch.cat(list(map(self.of_text, pooled.split(counts), lengths.split(counts))))

    def windows(self, texts: Sequence[str]) -> list[list[list[int]]]:
        if not (any(texts) and self.tokenizer[0]):  # a site tries it before it has any weights
            return [[] for _ in texts]
        tokenizer, prompt = parsed(self.saved_tokenizer()), self.recipe.prompt
        return [windows_of(text, tokenizer, self.window, prompt) for text in texts]

    def of_windows(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """Runs the network on [windows, tokens], and pools each window."""
        outputs = self.network(input_ids=tokens, attention_mask=mask).last_hidden_state
        outputs = outputs.to(next(self.network.parameters()).dtype)
        places = mask.cumsum(1)
        is_pooled = (mask * (places > self.recipe.unpooled)).to(outputs)[..., None]
        places = places.to(outputs)[..., None]
        return torch.cat([_pool(mode, outputs, is_pooled, places) for mode in self.recipe.modes], 1)

    def of_text(self, windows: Tensor, lengths: Tensor) -> Tensor:
        """Returns one text's vector, [1, width], from what `of_windows` gave."""
        total = lengths.sum()
        mean = (windows * (lengths / total.clamp(min=1))[:, None]).sum(0, keepdim=True)
        return self.steps(mean) * (total > 0)

    def saved_tokenizer(self) -> bytes:
        """The text of its tokenizer.json."""
        return self.tokenizer.cpu().numpy().tobytes()


class Normalize(nn.Module):
    def forward(self, vectors: Tensor) -> Tensor:
        return nn.functional.normalize(vectors)


def _step(step: Dense | str) -> nn.Module:
    if not isinstance(step, Dense):
        return Normalize()
    activation = nn.Tanh() if step.activation == "Tanh" else nn.Identity()
    return nn.Sequential(nn.Linear(step.inputs, step.outputs, step.bias), activation)


def _pool(mode: Mode, outputs: Tensor, mask: Tensor, places: Tensor) -> Tensor:
    """``mask`` and ``places``, which count from 1, are [windows, tokens, 1]."""
    if mode == "max":
        return outputs.masked_fill(mask == 0, torch.finfo(outputs.dtype).min).amax(1)
    count = mask.sum(1, keepdim=True)
    if mode in ("cls", "lasttoken"):
        mask = mask * (mask.cumsum(1) == (1 if mode == "cls" else count))
    elif mode == "weightedmean":
        mask = mask * places
    total = mask.sum(1).clamp(min=1)
    return (outputs * mask).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


def _positions(network: Any) -> int:
    """The tokens that a network has positions for. RoBERTa's start after the padding's index."""
    positions = getattr(network.config, "max_position_embeddings", None) or 0
    skipped = 1 + getattr(getattr(network, "embeddings", None), "padding_idx", -1)
    return positions - skipped if positions > 0 else 512
