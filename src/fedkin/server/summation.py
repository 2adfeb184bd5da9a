"""The arithmetic of `Sites.sum` and `Sites.mean`, in the open and under secure sums."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedkin.core import PerSite, Weights
from fedkin.core.calls import LEAST_IN_A_SUM, Call, SumTerms
from fedkin.core.state import Values
from fedkin.errors import RunError
from fedkin.privacy.encoding import Encoded, added, decode

Reduce = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Summation:
    """How the replies to one call are added up.

    A `METRIC` is always averaged by the sites' sizes, and a `SITE_METRIC` is not added at all.
    """

    shares: Tensor
    """What each site's reply is multiplied by: [sites], or [groups, sites] for a total each."""
    is_mean: bool
    """Whether a total is divided by the shares of the sites that answered."""
    sizes: Tensor

    def totals(
        self,
        call: Call,
        answered: list[int],
        replies: Values,
        held: list[int] | None = None,
        reduce: Reduce = lambda total: total,
    ) -> Values:
        """The total of each field of the stacked replies.

        Args:
            held: The positions in ``answered`` whose replies these are, if not all.
            reduce: Adds the totals of the replies that other processes hold.
        """
        totals = {}
        for name, value in replies.items():
            release = call.releases[name]
            own = Summation(self.sizes, True, self.sizes) if release.kind == "metric" else self
            add = partial(own._add, answered=answered, held=held, reduce=reduce)
            if release.by_site:
                totals[name] = value
            elif release.shape is None:
                totals[name] = [sum(each) for each in zip(*value, strict=True)]
            elif isinstance(value, Weights):
                totals[name] = value.map(partial(_as_a_models_tensor, add))
            else:
                is_exact = value.is_floating_point() or not own.is_mean
                total = _in_its_type(add, value if is_exact else value.float())
                totals[name] = total if own.shares.ndim == 2 else total[0]
        return totals

    def _add(
        self, stacked: Tensor, answered: list[int], held: list[int] | None, reduce: Reduce
    ) -> Tensor:
        rows = self.shares.reshape(-1, self.shares.shape[-1])[:, answered].to(stacked)
        if self.is_mean:
            whole = rows.sum(1, keepdim=True)
            rows = rows / whole.where(whole != 0, 1)  # a group without members gets zeros
        if held is not None:
            rows = rows[:, held]
        shape = stacked.shape[1:]
        total = rows @ stacked.reshape(len(stacked), math.prod(shape))
        return reduce(total).reshape(len(rows), *shape)


def _as_a_models_tensor(add: Reduce, stacked: Tensor) -> Tensor:
    """A model's mask stays boolean, where a statistic's would become a count."""
    return _in_its_type(add, stacked).to(stacked.dtype)


def _in_its_type(add: Reduce, stacked: Tensor) -> Tensor:
    """Adds whole numbers in float64 on the CPU, since a GPU cannot multiply their matrices."""
    if stacked.is_floating_point():
        return add(stacked)
    dtype = torch.long if stacked.dtype == torch.bool else stacked.dtype
    return add(stacked.cpu().double()).round().to(stacked.device, dtype)


def with_terms(call: Call, members: list[int], summation: Summation, names: list[str]) -> Call:
    """Returns the call as a secure sum. Raises RunError if the total would single out a site."""
    shares = summation.shares.reshape(-1, len(names)).tolist()
    sizes = summation.sizes.tolist()
    groups = [[site for site in members if row[site]] for row in shares]
    if sorted(site for group in groups for site in group) != sorted(members):
        raise _unfit(call, "each site must have a share in exactly one total")
    if any(0 < len(group) < LEAST_IN_A_SUM for group in groups):
        raise _unfit(call, f"each total needs at least {LEAST_IN_A_SUM} sites")
    own = {site: row[site] for row, group in zip(shares, groups, strict=True) for site in group}
    by_size = any(share != 1 for share in own.values())
    if by_size and any(share != sizes[site] for site, share in own.items()):
        raise _unfit(call, "the shares must be equal, or be the sites' sizes")
    if not all(_is_common(value, group) for value in call.payload.values() for group in groups):
        raise _unfit(call, "all sites of one total must get the same payload")

    terms = SumTerms(
        groups=[[names[site] for site in group] for group in groups],
        by_size=by_size,
        is_mean=summation.is_mean,
        sizes={names[site]: sizes[site] for site in members},
    )
    return replace(call, terms=terms)


def secure_totals(
    call: Call, summation: Summation, groups: Sequence[Encoded | None], like: Values
) -> Values:
    """Decodes the sum of each group, which is None without members.

    ``like`` has the shapes and types of a reply.
    """
    fields: Values = {}
    for name, release in call.releases.items():
        form, value = release.encoding, like[name]
        given = [group[name] for group in groups if group is not None]
        if release.shape is None:
            fields[name] = form.to_integers(added(given))
        elif release.kind == "metric":
            fields[name] = decode(form, [added(given)], _as_total(value, is_mean=True))[0]
        else:
            rows = [np.zeros_like(given[0]) if group is None else group[name] for group in groups]
            if isinstance(value, Tensor):
                total = decode(form, rows, _as_total(value, summation.is_mean))
                fields[name] = total if summation.shares.ndim == 2 else total[0]
            else:
                fields[name] = decode(form, rows, value)
    return fields


def require_open(call: Call) -> None:
    """Raises RunError for a call that would show the server what only a sum may show."""
    if hidden := call.hidden_fields:
        raise RunError(
            f"{call.function.__qualname__} is asked for each site's own '{hidden[0]}', which "
            "secure sums hide. Use sites.sum or sites.mean, or else declare needs_single_replies = "
            'True and set privacy.secure = "auto".'
        )
    if any(isinstance(value, PerSite) for value in call.payload.values()):
        raise _unfit(call, "sites.ask must give all sites the same payload")


def _as_total(like: Tensor, is_mean: bool) -> Tensor:
    """Returns an empty stack of the type that the total of such values has."""
    if like.is_floating_point():
        return like[:0]
    return like[:0].float() if is_mean else like[:0].long()


def _is_common(value: object, group: list[int]) -> bool:
    if not (group and isinstance(value, PerSite)):
        return True
    return value.rows is not None and len(value.rows[torch.tensor(group)].unique()) == 1


def _unfit(call: Call, rule: str) -> RunError:
    return RunError(f"{call.function.__qualname__} cannot run under secure sums: {rule}.")
