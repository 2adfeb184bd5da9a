"""Checks that a method keeps the protocol's promises. Run it on your own."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from fedkin.config.sections import Runtime
from fedkin.core import Key, Method, Weights
from fedkin.core.calls import Call
from fedkin.core.releases import Common
from fedkin.core.state import Values, from_bytes, pack, to_bytes
from fedkin.core.sum_method import SumMethod
from fedkin.data import Augment, Federation, SiteRows
from fedkin.data.load_info import LoadInfo
from fedkin.data.readers.options import ReadOptions
from fedkin.errors import RunError
from fedkin.methods.auto import CHOICES, Auto
from fedkin.models import Model
from fedkin.models.patches import grid_shape
from fedkin.models.trained import Standardize, Trained
from fedkin.runs import networks
from fedkin.runs.features import Features
from fedkin.runs.stage_plan import inputs_of
from fedkin.server.backend import Answers
from fedkin.simulation.stage import Simulation
from fedkin.site.patches import Patches
from fedkin.tasks.anomaly import Anomaly
from fedkin.tasks.labels import NO_LABELS, Labels

__all__ = ["check_method"]

SIZES, HELD_OUT, SHAPE, CLASSES = (5, 16, 17, 17, 24, 3), 4, (1, 6, 6), 3
Tensors = dict[str, Tensor]
Encoder = Literal["dense", "conv", "frozen"]


def check_method(method: Method, *, rounds: int = 3) -> None:
    """Raises AssertionError, with the reason, unless all of this holds:

    - What is sent is what was declared.
    - Sites run side by side give what they give one at a time.
    - Sending every message as bytes changes no bit, and nor does resuming from a checkpoint.
    - One site's data cannot change another's reply to the same request.
    - Test data cannot change any weight, even when the run is scored after every round.

    It trains on small made-up sites of unequal size, in float64: a dense network with every site
    in every round, and one with BatchNorm and dropout with some sites absent. A `SumMethod` gets
    frozen features instead. For `Auto`, it checks each method that may be chosen. Give the method
    few ``local_steps``, so that this takes seconds.
    >>> import fedkin
    >>> fedkin.testing.check_method(fedkin.FedAvg(local_steps=2))
    """
    if isinstance(method, Auto):
        for kind in CHOICES:
            given = method.settings_for(kind)
            known = {name: value for name, value in given.items() if name in kind.model_fields}
            check_method(kind(**known), rounds=rounds)
        return
    encoders: list[Encoder] = ["frozen"] if isinstance(method, SumMethod) else ["dense", "conv"]
    for encoder in encoders:
        try:
            _Trial(method, rounds, encoder).check()
        except RunError as error:
            raise AssertionError(f"A reply did not pass the gate. {error}") from error


class _Trial:
    def __init__(self, method: Method, rounds: int, encoder: Encoder) -> None:
        self.method, self.rounds, self.encoder = method, rounds, encoder
        self.federation = _federation()

    def check(self) -> None:
        expected = _finish(self.start())
        self.check_isolation()

        wire = _finish(self.start(engine="wire"))
        _compare(wire, expected, "Sending messages as bytes, in a second run, changed")

        batched = self.start(engine="batched")
        batched.sites.width = len(SIZES)  # also for a network that would run one site at a time
        _compare(_finish(batched), expected, "Running sites side by side changed", tolerance=1e-7)

        first = self.start()
        for _ in range(first.rounds // 2):
            first.step()
        checkpoint = to_bytes(first.snapshot())
        # A fresh copy of the settings, as in a new process.
        resumed = self.start(method=type(self.method).model_validate(_settings(self.method)))
        resumed.restore(from_bytes(checkpoint, "cpu"))
        _compare(_finish(resumed), expected, "Resuming from a checkpoint changed")

        scrambled = self.start(_scrambled(self.federation, self.federation.rows("test")))
        scored = _finish(scrambled, after_round=_score)
        _compare(scored, expected, "Scoring on other test data changed")

    def check_isolation(self) -> None:
        """Replays a run's requests to sites of which one has other data."""
        changed = 2  # it shares its size, and so its batches' shape, with another site
        original = self.start(engine="batched")
        other = self.start(_scrambled(self.federation, self.federation.sites[changed].train))
        original.sites.width = other.sites.width = len(SIZES)
        ask = original.backend.ask

        def ask_both(call: Call, members: list[int]) -> Answers:
            answers = ask(call, members)
            replies, again = answers.fields, other.backend.ask(call, members).fields
            rest = [at for at, site in enumerate(members) if site != changed]
            second, first = ({n: t[rest] for n, t in pack(r)[0].items()} for r in (again, replies))
            _compare(
                second, first, f"In {call.function.__qualname__}, one site's data changed another's"
            )
            return answers

        if not self.method.pools_data:
            vars(original.backend)["ask"] = ask_both
            _finish(original)

    def start(
        self,
        federation: Federation | None = None,
        engine: str = "serial",
        method: Method | None = None,
    ) -> Simulation:
        federation, method = federation or self.federation, method or self.method
        more: Values = {
            "augment": Augment(preset="digits"),
            "standardize": Standardize(torch.tensor([0.5]), torch.tensor([0.3])),
        }
        patches = _patches(federation, method)
        if "classes" not in method.tasks:
            converted = _with_label_sets if Labels.name in method.tasks else _with_anomalies
            federation = converted(federation)
        if self.encoder == "frozen":  # a row of pixels stands for features, and the next for a view
            rows = federation.inputs[:, 0].double() / 255
            federation = replace(federation, inputs=rows[:, 0], public=None)
            more = {
                "standardize": Standardize(torch.zeros(1), torch.ones(1)),
                "views": rows[:, 1 : 1 + method.feature_views] if method.feature_views else None,
                "on_features": True,
            }
        if method.protected_by:
            federation = federation.with_common(Common(classes=federation.classes))
        grid = patches.shape if patches else ()
        method = method.suited_to(replace(inputs_of(federation.spec), grid=grid))
        with Key("check").seeding_torch():
            dense = nn.Flatten(), nn.Linear(36, 5), nn.ReLU()
            conv = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Tanh(), nn.Dropout(0.2), nn.Flatten()
        encoder = nn.Sequential(*{"dense": dense, "conv": conv, "frozen": ()}[self.encoder])
        return Simulation(
            method,
            networks.with_heads(encoder, method, federation.shape, CLASSES, seed=0),
            federation,
            rounds=method.rounds_needed(self.rounds),
            participation=0.7 if self.encoder == "conv" else 1.0,
            runtime=Runtime.model_validate(
                {"device": "cpu", "precision": "float64", "engine": engine}
            ),
            patches=patches,
            **more,
        )


def _federation() -> Federation:
    rng, ends = Key("check").generator(), np.cumsum([size + HELD_OUT for size in SIZES])
    sites = []
    for number, rows in enumerate(np.split(np.arange(ends[-1]), ends[:-1])):
        train, test = rows[:-HELD_OUT], rows[-HELD_OUT:]
        sites.append(SiteRows(f"site-{number}", train, train, test[:0], test))
    images = torch.from_numpy(rng.integers(256, size=(ends[-1] + 10, *SHAPE), dtype=np.uint8))
    labels = torch.from_numpy(rng.integers(CLASSES, size=ends[-1]))
    return Federation(images[:-10], labels, ("a", "b", "c"), tuple(sites), public=images[-10:])


def _patches(federation: Federation, method: Method) -> Patches | None:
    """Gives a method that reads nothing but patches those of a small, untrained network."""
    if method.reads_features:
        return None
    model = Model(name="resnet18", width=1, norm="none", pooling="patches")
    encoder, spans = networks.new_encoder(model, SHAPE, seed=0), method.patch_spans
    features = Features(Trained(encoder, Weights.of(encoder), Standardize.nothing()).module())
    return Patches(features, federation.inputs, spans, grid_shape(encoder, SHAPE, spans))


def _with_anomalies(federation: Federation) -> Federation:
    """Takes the last class for the defects."""
    labels, info = federation.labels == CLASSES - 1, LoadInfo(ReadOptions(task=Anomaly.name))
    return replace(
        federation, labels=labels, targets=labels.double(), classes=Anomaly.strata, load_info=info
    )


def _with_label_sets(federation: Federation) -> Federation:
    """Takes the first class for no label. The first site never recorded the last label."""
    targets = one_hot(federation.labels, CLASSES)[:, 1:].double()
    targets[federation.sites[0].train, -1] = torch.nan
    classes, info = (NO_LABELS, *federation.classes[1:]), LoadInfo(ReadOptions(task=Labels.name))
    return replace(federation, targets=targets, classes=classes, load_info=info)


def _scrambled(federation: Federation, rows: np.ndarray) -> Federation:
    inputs, labels = federation.inputs.clone(), federation.labels.clone()
    inputs[rows], labels[rows] = 255 - inputs[rows], (labels[rows] + 1) % CLASSES
    return replace(federation, inputs=inputs, labels=labels)


def _settings(method: Method) -> Values:
    return {name: getattr(method, name) for name in method.model_fields_set}


def _score(simulation: Simulation) -> None:
    if simulation.method.objective.uses_labels:
        simulation.accuracies()


def _finish(
    simulation: Simulation, after_round: Callable[[Simulation], None] = lambda simulation: None
) -> Tensors:
    """Every tensor that the server and the sites end with."""
    while simulation.round < simulation.rounds:
        simulation.step()
        after_round(simulation)
    return pack(simulation.snapshot() | simulation.trained().values())[0]


def _compare(actual: Tensors, expected: Tensors, cause: str, tolerance: float = 0) -> None:
    for name in sorted(actual.keys() | expected.keys()):
        try:
            torch.testing.assert_close(actual[name], expected[name], rtol=tolerance, atol=tolerance)
        except (AssertionError, KeyError) as error:
            raise AssertionError(f"{cause} '{name}'. {error}") from None
