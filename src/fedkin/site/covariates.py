"""The sites' last step: correcting their finished models by their covariates.

Nothing here leaves a site. All that does leave is made from the predictions as they were before.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from fedkin.core import Inputs, Key
from fedkin.core.state import Values
from fedkin.core.text import some
from fedkin.data import Federation
from fedkin.data.covariates import Covariates
from fedkin.scoring.correction import Correction
from fedkin.scoring.results import GIVEN_AWAY
from fedkin.scoring.sums import SitePredictions, metrics_of
from fedkin.site.correcting import FEWEST, Correcting
from fedkin.site.leakage import column_errors
from fedkin.site.stage_data import StageData
from fedkin.tasks import TASKS


class Corrected:
    """Each site's predictions with its covariates, given those without, in the sites' order."""

    def __init__(
        self, plain: Sequence[SitePredictions], federation: Federation, inputs: Inputs, key: Key
    ) -> None:
        self._federation, self._inputs = federation, inputs
        self._plain = dict(zip(federation.names, plain, strict=True))
        self._covariates = {
            site: own
            for site, own in federation.load_info.covariates.items()
            if site in self._plain and own.columns.features
        }
        self.corrections: dict[str, Correction] = {}
        """For the own model of each site that has covariates and enough labels."""
        self.predictions = [
            self._corrected(site, key / site) if site in self._covariates else own
            for site, own in self._plain.items()
        ]

    def _corrected(self, site: str, key: Key) -> SitePredictions:
        """Corrects the site's own model and each baseline in the same way."""
        plain, covariates = self._plain[site], self._covariates[site]
        made = {at: plain.calibrated(at[1]) for at in plain.made if at[0] == "own"}
        made, known = {**plain.made, **made}, {}
        for model in [model for model, source in made if source == "folds"]:
            held, rows = made[model, "folds"], plain.rows[model, "folds"]
            # Without an encoder of the sites' making, the two baselines are one.
            if (same := held.outputs.numpy().tobytes()) not in known:
                task, strata = TASKS[self._inputs.task], self._federation.labels.numpy()[rows]
                features, columns = covariates.at(rows), covariates.columns
                known[same] = Correcting(task, held, features, columns, strata, key).fitted()
            if (fitted := known[same]) is None:
                continue
            correction, outputs = fitted
            made[model, "folds"] = held._replace(outputs=outputs)
            for at in [at for at in made if at[0] == model and at[1] != "folds"]:
                outputs = correction(made[at].outputs, covariates.at(plain.rows[at]))
                made[at] = made[at]._replace(outputs=outputs)
            if model == "own":
                self.corrections[site] = correction
        return replace(plain, made=made, temperature=1.0)

    def section(self) -> Values:
        """Returns the section "covariates" of results.json."""
        sites, sums = {}, []
        for site, plain in self._plain.items():
            metrics = plain.metrics.with_offsets(plain.offsets)
            sums.append(plain.scored("own").sums(metrics))
            sites[site] = {"effects": self._effects(site), "without": self._figures(sums[-1])}
        total = {name: torch.stack([own[name] for own in sums]).sum(0) for name in sums[0]}
        return {"without": self._figures(total), "sites": sites}

    def _figures(self, sums: Values) -> Values:
        metrics = metrics_of(self._inputs)
        summary = metrics.summary(sums)
        return {figure.name: summary.get(figure.name) for figure in (metrics.main, *metrics.others)}

    def _effects(self, site: str) -> dict[str, float]:
        """The deviation that each column adds to a score over the site's labels, largest first."""
        if (correction := self.corrections.get(site)) is None:
            return {}
        features = self._covariates[site].at(self._plain[site].rows["own", "folds"]).double()
        sizes = {}
        for name, span in zip(correction.columns.names, correction.columns.spans, strict=True):
            added = features[:, span] @ correction.effects[span]
            sizes[name] = round(float(added.std(0).max()), 3)
        return dict(sorted(sizes.items(), key=lambda each: -each[1]))

    def warnings(self) -> Iterator[str]:
        if unused := [site for site in self._plain if site not in self.corrections]:
            yield (
                f"No covariate is used at {some(unused)}. A site needs values in one, and at least "
                f"{FEWEST} unrelated labels that were held out in turn, in more than one class."
            )
        losses: Counter[str] = Counter()
        guessing: Counter[str] = Counter()
        for site, own in self._covariates.items():
            *by_column, blind = self._column_errors(site, own)
            losses.update(dict(zip(own.columns.names, by_column, strict=True)))
            guessing.update(dict.fromkeys(own.columns.names, blind))
        if names := [name for name in losses if losses[name] < GIVEN_AWAY * guessing[name]]:
            yield (
                f"The column {some(names)} alone gives the answer away, so the scores may be too "
                "good. If it is not known at the time of predicting, take it out of "
                "data.covariates."
            )

    def _column_errors(self, site: str, own: Covariates) -> list[float]:
        """Reads one example of each group, since a patient's images share their covariates."""
        federation = self._federation
        rows = federation.sites[federation.names.index(site)].labeled
        if federation.groups is not None:
            rows = rows[np.unique(federation.groups[rows], return_index=True)[1]]
        targets = None if federation.targets is None else federation.targets[rows]
        data = StageData([site], own.at(rows), federation.labels[rows], [], {}, targets=targets)
        inputs = replace(self._inputs, columns=own.columns.layout())
        return column_errors(data, np.arange(len(rows)), inputs, metrics_of(inputs)).tolist()
