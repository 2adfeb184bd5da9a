"""Scoring an encoder. It pools the sites' data and reads every label, as only a simulation can."""

from statistics import fmean

import torch
from torch import Tensor, nn

from fedkin.config.sections import Evaluate
from fedkin.core import Key
from fedkin.core.devices import Precision
from fedkin.core.state import Values
from fedkin.data import UNLABELED, Federation
from fedkin.data.dataset import Rows
from fedkin.models.embedding import embed
from fedkin.models.trained import Trained
from fedkin.runs.features import Features
from fedkin.scoring.results import PROBES
from fedkin.simulation import probes
from fedkin.simulation.probes import finetuned, labeled_share

MOST_ENCODERS = 10  # where each site has its own encoder, a score is the mean over this many
CURVE_BANK, CURVE_QUERIES, RANK_SAMPLE = 4000, 1000, 512


def effective_rank(features: Tensor) -> float:
    """How many directions the features really use (Roy and Vetterli, 2007). 0 if constant."""
    features = features.double()
    spread = torch.linalg.svdvals(features - features.mean(0))
    if spread.norm() <= 1e-4 * features.norm():
        return 0.0
    return float(torch.special.entr(spread / spread.sum()).sum().exp())


class EncoderScores:
    def __init__(
        self, federation: Federation, settings: Evaluate, key: Key, precision: Precision
    ) -> None:
        self.inputs, self.labels = federation.inputs, federation.labels
        self.settings, self.key, self.precision = settings, key, precision
        train = (key / "train").generator().permutation(federation.rows("train"))
        self.sample = train[:RANK_SAMPLE]
        self.bank = train[self.labels.numpy()[train] != UNLABELED][: settings.probe_examples]
        if federation.targets is not None:  # the probes are classifiers
            self.bank = self.bank[:0]
        self.held_out = {
            part: (key / part).generator().permutation(rows)
            for part, rows in (
                ("validation", federation.rows("validation")),
                ("test", federation.rows("test")),
            )
            if len(rows) and len(self.bank)
        }

    def final(self, encoders: Trained) -> Values:
        """Test scores; and, under "validation", the same on validation data, if there is any."""
        each = [self._probe(encoder) for encoder in self._modules(encoders) if self.held_out]
        means = {
            part: {name: fmean(scores[part][name] for scores in each) for name in each[0][part]}
            for part in self.held_out
        }
        return means.pop("test", PROBES) | means

    def curve_point(self, encoders: Trained) -> Values:
        """A quick kNN score, on validation data if there is any, and the effective rank."""
        point: Values = {"effective_rank": self.rank(encoders)}
        if self.held_out:
            bank, queries = (
                self.bank[:CURVE_BANK],
                next(iter(self.held_out.values()))[:CURVE_QUERIES],
            )
            accuracies = []
            for encoder in self._modules(encoders):
                features = embed(encoder, self.inputs, bank)
                classify = probes.knn(features, self.labels[bank], self.settings.neighbors)
                accuracies.append(
                    self._accuracy(classify, embed(encoder, self.inputs, queries), queries)
                )
            point["knn"] = fmean(accuracies)
        return point

    def rank(self, encoders: Trained) -> float:
        """The least effective rank among the encoders, on training examples. Needs no labels."""
        return min(
            effective_rank(embed(e, self.inputs, self.sample)) for e in self._modules(encoders)
        )

    def _probe(self, encoder: nn.Module) -> dict[str, dict[str, float]]:
        kept = Features(encoder, self.precision)  # personalization needs many of the same
        features, labels = kept.of(self.inputs, self.bank), self.labels[self.bank]
        classifiers = {
            "linear": [probes.linear(features, labels)],
            "knn": [probes.knn(features, labels, self.settings.neighbors)],
            "few_shot": [
                probes.few_shot(features, labels, self.settings.shots, self.key / "shots" / draw)
                for draw in range(self.settings.draws)
            ],
        }
        scores = {}
        for part, rows in self.held_out.items():
            queries = kept.of(self.inputs, rows)
            scores[part] = {
                name: fmean(self._accuracy(classify, queries, rows) for classify in drawn)
                for name, drawn in classifiers.items()
            }
        for share in self.settings.semi_supervised:
            few = labeled_share(self.bank, self.labels, share)
            key = self.key / "finetune" / str(share)
            model = finetuned(encoder, self.inputs[few], self.labels[few], self.settings, key)
            for part, rows in self.held_out.items():
                logits = embed(model, self.inputs, rows)
                accuracy = self._accuracy(lambda logits: logits.argmax(1), logits, rows)
                scores[part][f"semi_supervised_{100 * share:g}"] = accuracy
        return scores

    def _accuracy(self, classify: probes.Classifier, features: Tensor, rows: Rows) -> float:
        return 100 * int((classify(features) == self.labels[rows]).sum()) / len(rows)

    def _modules(self, encoders: Trained) -> list[nn.Module]:
        return [encoders.module(site) for site in range(min(encoders.weights.width, MOST_ENCODERS))]
