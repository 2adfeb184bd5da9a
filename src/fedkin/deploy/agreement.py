"""The server's handshake: what real sites hold, and the classes and inputs that they agree on."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch

from fedkin.core.state import Values
from fedkin.data import Federation, SiteRows
from fedkin.data.classes import agree_on_classes, class_indices
from fedkin.data.gathering import agree_on_shape
from fedkin.data.intake import Intake
from fedkin.data.reading import Reading
from fedkin.data.sites import class_names
from fedkin.data.tables.agreement import agree_on_columns
from fedkin.deploy.forms import example_counts
from fedkin.deploy.remote import RemoteHandshake
from fedkin.errors import InputError


@dataclass(frozen=True)
class Agreement:
    federation: Federation
    """As the server sees it: names, classes and a shape, and no example."""
    sites: dict[str, Values]
    """Each site's counts, as results.json gives them."""

    @classmethod
    def reach(cls, handshake: RemoteHandshake, reading: Reading) -> "Agreement":
        counts = {site: reply["counts"] for site, reply in handshake.ask(example_counts).items()}
        if not any(own["train"] for own in counts.values()):
            raise InputError("No site has a training example.")
        spelt = {site: reply["classes"] for site, reply in handshake.ask(class_names).items()}
        classes, notes = agree_on_classes(list(spelt.values()))
        shape, columns = agree_on_shape(handshake, reading, None), None
        if shape is None:
            columns, on_columns = agree_on_columns(handshake, reading.categorical)
            shape, notes = (columns.features,), notes + on_columns

        sites, none = {}, np.arange(0)
        for site in handshake.sites:
            by_class: Counter[str] = Counter()
            for name, at in zip(
                spelt[site], class_indices(list(spelt[site]), classes), strict=True
            ):
                by_class[classes[at]] += spelt[site][name]
            sites[site] = counts[site] | {"classes": dict(sorted(by_class.items()))}
        federation = Federation(
            torch.zeros(0, *shape),
            torch.from_numpy(none),
            classes,
            tuple(SiteRows(site, none, none, none, none) for site in sites),
            "table" if columns else None,
            intake=Intake(reading, columns, notes=notes),
        )
        return cls(federation, sites)

    def sizes(self, part: str) -> list[int]:
        return [own[part] for own in self.sites.values()]

    def data_section(self, shape: tuple[int, ...], has_groups: bool) -> Values:
        return {
            "classes": list(self.federation.classes),
            "shape": list(shape),
            "skipped": sum(self.sizes("skipped")),
            "has_groups": has_groups,
            "notes": self.federation.intake.notes,
            "sites": self.sites,
        }
