"""One method on one federation, outside any run: for tests, benchmarks and estimates."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor, nn

from fedkin.config.sections import Runtime
from fedkin.core import Method
from fedkin.core.state import Values
from fedkin.core.sum_method import SumMethod
from fedkin.data import Augment, Federation
from fedkin.local.backend import LocalBackend
from fedkin.models.trained import Standardize, Trained, trainable_weights
from fedkin.privacy.account import Account
from fedkin.privacy.gate import Gate, Shapes
from fedkin.runs.stage_plan import StagePlan, inputs_of, require_examples
from fedkin.server.rounds import Rounds
from fedkin.server.selected_sites import SelectedSites
from fedkin.site import predictions
from fedkin.site.activations import Activations
from fedkin.site.patches import Patches
from fedkin.site.runtime import SiteRuntime
from fedkin.site.stage_data import StageData


class Simulation(Rounds):
    """The rounds of one stage together with its sites, before round 1.

    Args:
        on_features: Whether the federation's inputs are an encoder's features.
        views: The features of fixed views, as in `StageData`, for a method with `feature_views`.
        activations: What batches hold in place of the images, if the network is of last blocks.
        patches: For a method with `patch_spans`.
        accounts: Each site's privacy account.
        is_secure: Whether sums are secure ones.

    The other arguments are those of `StagePlan`.
    """

    def __init__(
        self,
        method: Method,
        network: nn.Sequential,
        federation: Federation,
        *,
        rounds: int,
        participation: float = 1.0,
        runtime: Runtime | None = None,
        augment: Augment | None = None,
        standardize: Standardize | None = None,
        on_features: bool = False,
        views: Tensor | None = None,
        activations: Activations | None = None,
        patches: Patches | None = None,
        accounts: Mapping[str, Account] | None = None,
        is_secure: bool = False,
    ) -> None:
        runtime, uses_labels = runtime or Runtime(), method.objective.uses_labels
        inputs = method.inputs if isinstance(method, SumMethod) else inputs_of(federation.spec)
        stage = StagePlan(
            method,
            network.to(runtime.find_device(), runtime.dtype),
            replace(inputs, kind="features") if on_features else inputs,
            rounds,
            participation,
            runtime,
            augment or Augment(),
            standardize,
        )
        data = StageData.of(federation, uses_labels, method.uses_unlabeled)
        data = replace(data, views=views, activations=activations, patches=patches)
        require_examples(method, network, list(map(len, data.train)))
        if uses_labels:
            data = data.in_folds(data.dealt(stage.inputs.folds, stage.key))
        gate = Gate({}, None, Shapes(trainable_weights(network), stage.inputs), accounts or {})
        self.rounds = rounds
        self.names = federation.names
        self.sites = SiteRuntime(stage, data, gate)
        public = None if uses_labels else federation.public
        backend = LocalBackend(lambda name: self.sites, is_secure=is_secure)
        super().__init__(stage, backend, public, data.marginals)

    def all_sites(self) -> SelectedSites:
        """Every site, even those that cannot train."""
        return self.selected(list(range(len(self.names))), self.round)

    def trained(self) -> Trained:
        """The models that the sites would have if training ended now."""
        return self.sites.personal_models(self.handout(), self.round)

    def accuracies(self) -> Values:
        """Those models' pooled "accuracy" and "validation_accuracy"."""
        return predictions.curve_point(self.sites, self.handout(), self.round)
