"""Classifiers on an encoder's features, which measure how good it is: frozen, or fine-tuned."""

import copy
import math
import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from fedkin.config.sections import Evaluate
from fedkin.core import Key
from fedkin.data.dataset import Rows
from fedkin.models.layers import mlp_head

Classifier = Callable[[Tensor], Tensor]
KNN_TEMPERATURE = 0.1

LR, BATCH_SIZE = 1e-3, 128


def knn(features: Tensor, labels: Tensor, neighbors: int) -> Classifier:
    """The nearest examples by cosine vote, each with the weight exp(cosine / 0.1)."""
    bank, classes = normalize(features), int(labels.max()) + 1

    def classify(queries: Tensor) -> Tensor:
        cosine, nearest = (normalize(queries) @ bank.T).topk(
            min(neighbors, len(bank)), sorted=False
        )
        votes = cosine.new_zeros(len(queries), classes)
        return votes.scatter_add_(1, labels[nearest], (cosine / KNN_TEMPERATURE).exp()).argmax(1)

    return lambda queries: torch.cat([classify(chunk) for chunk in queries.split(256)])


def linear(features: Tensor, labels: Tensor) -> Classifier:
    """Logistic regression (L-BFGS, C = 1), on features centred and scaled to mean variance 1."""
    from sklearn.exceptions import ConvergenceWarning  # slow to import
    from sklearn.linear_model import LogisticRegression

    if len(labels.unique()) == 1:
        return lambda queries: labels[:1].expand(len(queries))
    mean = features.mean(0)
    scale = float((features - mean).square().mean().sqrt()) or 1.0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # the cap on steps is the protocol
        warnings.filterwarnings("ignore", "The number of unique classes")
        fitted = LogisticRegression(max_iter=300).fit(
            ((features - mean) / scale).numpy(), labels.numpy()
        )
    return lambda queries: torch.from_numpy(fitted.predict(((queries - mean) / scale).numpy()))


def few_shot(features: Tensor, labels: Tensor, shots: int, key: Key) -> Classifier:
    """A linear probe given ``shots`` random labels of each class."""
    rng = key.generator()
    members = (np.flatnonzero(labels.numpy() == label) for label in labels.unique().tolist())
    chosen = torch.from_numpy(np.concatenate([rng.permutation(rows)[:shots] for rows in members]))
    return linear(features[chosen], labels[chosen])


def labeled_share(rows: Rows, labels: Tensor, share: float) -> Rows:
    """The first rows of each class: that share of them, and at least one."""
    own = labels.numpy()[rows]
    members = (rows[own == label] for label in np.unique(own))
    return np.concatenate([each[: max(1, round(share * len(each)))] for each in members])


def finetuned(
    encoder: nn.Module, inputs: Tensor, labels: Tensor, settings: Evaluate, key: Key
) -> nn.Module:
    """A copy of the encoder under a trained head, after the last epoch. Adam, no augmentation."""
    like: Tensor = next(encoder.buffers())
    inputs, labels, rng = inputs.to(like.device), labels.to(like.device), key.generator()
    with key.seeding_torch(like.device):
        features, classes = encoder(inputs[:1]).shape[1], int(labels.max()) + 1
        head = mlp_head(features, settings.head_width, classes, batch_norm=True).to(like)
        model = nn.Sequential(copy.deepcopy(encoder), head).requires_grad_(False)
        trained = (model if settings.finetune == "whole" else head).requires_grad_().train()
        optimizer = torch.optim.Adam(trained.parameters(), LR)
        for _ in range(settings.finetune_epochs if len(inputs) > 1 else 0):
            order = torch.from_numpy(rng.permutation(len(inputs)))
            # Near-equal batches, so that none is too small for BatchNorm.
            for rows in order.tensor_split(math.ceil(len(order) / BATCH_SIZE)):
                optimizer.zero_grad()
                cross_entropy(model(inputs[rows]), labels[rows]).backward()
                optimizer.step()
    return model.eval()
