"""What only a simulation can measure: learning curves, and probes on the sites' pooled data."""

from collections.abc import Callable
from functools import cached_property, partial

from fedkin.core import Key
from fedkin.core.state import Values, digest, pack
from fedkin.core.sum_method import each_model, travelling
from fedkin.local.backend import LocalObserver
from fedkin.models.trained import Trained
from fedkin.server.rounds import Rounds
from fedkin.simulation.encoder_scores import EncoderScores
from fedkin.site import predictions
from fedkin.site.run import SiteRun, received

COLLAPSED_RANK = 3.0
FROZEN = ("features", "activations")


class SimulationObserver(LocalObserver):
    """Looks at the sites' models and data directly. Nothing that it sees is in a ledger."""

    _untrained: Trained
    _untrained_rank: float

    def __init__(self, sites: SiteRun) -> None:
        super().__init__(sites)
        self._recorder = sites.recorder
        self._config = sites.plan.config

    def curve(self, rounds: Rounds) -> Callable[[], Values]:
        if rounds.stage.name == "personalize":
            return partial(self._accuracy_point, rounds)
        if rounds.stage.inputs.kind in FROZEN:
            return super().curve(rounds)
        self._untrained = self._encoders(rounds).first()
        self._untrained_rank = self._scores.rank(self._untrained)
        return partial(self._encoder_point, rounds)

    def probes(self, rounds: Rounds) -> Values:
        if rounds.stage.inputs.kind in FROZEN:  # personalization compares what it has learnt
            return super().probes(rounds)
        encoders = self._sites.encoders
        assert encoders
        rank = self._scores.rank(encoders)
        self._check_for_collapse(rank)
        measured = self._recorder.remember(
            "checkpoints/pretrain/scores",
            self._config.evaluate.model_dump(mode="json"),
            partial(self._final_scores, encoders),
        )
        few_shot = measured["few_shot"]
        if few_shot is not None and few_shot < measured["untrained"]["few_shot"]:
            self._recorder.warn(
                "The encoder's few-shot score is below the untrained one's. Short pretraining can "
                "hurt: try more rounds, a lower lr if the loss rose, or augmentation that suits "
                "the data."
            )
        views = self._sites.runtime("pretrain").views_trained()
        return {"views_trained": views, "effective_rank": rank, **measured}

    @cached_property
    def _scores(self) -> EncoderScores:
        key = Key(self._config.runtime.seed, "evaluate")
        precision = self._sites.plan.metadata.precision
        return EncoderScores(self._sites.federation, self._config.evaluate, key, precision)

    def _encoders(self, rounds: Rounds) -> Trained:
        runtime = self._sites.runtime("pretrain")
        return runtime.personal_models(rounds.handout(), rounds.round).encoders()

    def _accuracy_point(self, rounds: Rounds) -> Values:
        runtime = self._sites.runtime("personalize")
        handout = received(runtime.stage, each_model(rounds.handout(), travelling))
        return predictions.curve_point(runtime, handout, rounds.round)

    def _encoder_point(self, rounds: Rounds) -> Values:
        score = partial(self._scores.curve_point, self._encoders(rounds))
        point = self._recorder.processes.once(score)
        if point["effective_rank"] == 0:  # a low rank can recover, so it is judged at the end
            self._check_for_collapse(0)
        return point

    def _final_scores(self, encoders: Trained) -> Values:
        config, untrained, known = self._config, self._untrained, self._recorder.known
        settings = [config.evaluate.model_dump(), config.runtime.seed, str(untrained.architecture)]
        name = digest(pack(untrained.values())[0], [self._sites.federation.digest(), *settings])
        if name not in known:
            known[name] = self._scores.final(untrained)
        return self._scores.final(encoders) | {"untrained": known[name]}

    def _check_for_collapse(self, rank: float) -> None:
        # Relative to the start, since narrow encoders and simple data have a low rank by nature.
        if rank < min(COLLAPSED_RANK, self._untrained_rank / 2) or rank == 0:
            self._recorder.warn(
                "The encoder has collapsed: its features use fewer than 3 directions, against "
                f"{self._untrained_rank:.0f} before training. Try a lower lr or milder "
                "augmentation."
            )
