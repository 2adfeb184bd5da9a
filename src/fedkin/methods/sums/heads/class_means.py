"""The other sites' class means, as one site can use them: without their noise, and moved to it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedkin.methods.sums.heads.site_space import SiteSpace

# Each variance is a share of that of one site's examples.
CLASS_VARIANCE, TEXT_CLASS_VARIANCE = 0.5, 0.1
"""That of a class's mean. Texts differ mostly in other things than their class."""
SITE_VARIANCE = 0.3
"""That of the shift between sites, which all classes have in common."""
CLASS_AT_SITE_VARIANCE = 0.03
"""That of what else sets a class at one site apart. It caps the worth of a large count."""
MIX_VARIANCE = 0.02
"""That of a class's share of a site's unlabeled examples, around an even one."""
SPREAD = 20
"""About the number of directions over which a site's examples vary."""


@dataclass(frozen=True)
class ClassMeans:
    """Each class's mean term, less the site's centre."""

    means: Tensor
    """[classes, width]."""
    counts: Tensor
    """How many of the site's own labels each is worth: [classes]."""

    @classmethod
    def of(cls, centred: Tensor, targets: Tensor) -> "ClassMeans":
        counts = targets.sum(0)
        return cls(targets.T @ centred / counts.clamp(min=1)[:, None], counts)


def from_totals(totals: Tensor, noise: float, own: ClassMeans, space: SiteSpace) -> ClassMeans:
    """Returns the others' means, given their totals, of which each row ends with its count.

    Under noise, a Wiener filter takes from each only the directions in which classes can be
    expected to differ by more than the noise. In the others, the site's ``own`` mean stands in.
    The totals have only the encoder's last depth, from which the site estimates the earlier ones.
    """
    counts, width = totals[:, -1], totals.shape[1] - 1
    means = totals[:, :-1] / counts.clamp(min=1)[:, None] - space.centre[:width]
    sure = (counts - noise).where(is_known(totals, noise), 0)
    worth = sure / (1 + CLASS_AT_SITE_VARIANCE * sure)
    if not noise:
        return ClassMeans(space.last.completed(means), worth)
    variances, axes = space.last.principal
    # A few examples show only some of the directions. All others get an even share of the rest.
    unseen = variances.sum() * SPREAD / (SPREAD + len(space.centred)) / width
    between = TEXT_CLASS_VARIANCE if space.has_words else CLASS_VARIANCE
    signal = between * sure.square()[:, None] * (pad(variances, (0, 1)) + unseen)
    gains = signal / (signal + noise**2)
    along, across, gaps = gains[:, :-1], gains[:, -1:], means - own.means[:, :width]
    filtered = across * gaps + (gaps @ axes.T * (along - across)) @ axes
    means = own.means + space.last.completed(filtered)
    return ClassMeans(means, worth * (along @ variances) / variances.sum().clamp(min=1e-12))


def is_known(totals: Tensor, noise: float) -> Tensor:
    """Tells which classes have a count that is more than noise or rounding."""
    return totals[:, -1] - noise > 0.5


def shifted(others: ClassMeans, own: ClassMeans, space: SiteSpace) -> ClassMeans:
    """Moves the others' means by one shift, to where those classes should lie at this site.

    Two things show the shift. One is how the site's labeled examples differ from the others'. The
    other is that the site's mean is a mix of its classes' means. That is far more exact, but for
    the mix itself, which is therefore fitted to the first.
    """
    is_shared = others.counts > 0
    if not is_shared.any():
        return others
    weights = own.counts * others.counts / (own.counts + others.counts).clamp(min=1e-12)
    label_variance = 1 / (weights.sum() + 1 / SITE_VARIANCE)
    by_labels = label_variance * weights @ (own.means - others.means)

    is_there, examples = is_shared | (own.counts > 0), len(space.centred)
    unlabeled = 1 - own.counts.sum() / examples
    mix = own.counts / examples + unlabeled * is_there / is_there.sum()
    means, moving = others.means.where(is_shared[:, None], own.means), mix[is_shared].sum()
    if not moving:  # the site has only classes of its own
        return others
    by_mean = -mix @ means / moving
    own_variance = (mix.square() / own.counts.clamp(min=1))[~is_shared].sum()
    mean_variance = (1 / examples + own_variance) / moving**2

    gap, variance = by_labels - by_mean, label_variance + mean_variance
    # What each class's share does to the mean, for a change of one deviation.
    effects = (means - mix @ means)[is_there] * MIX_VARIANCE**0.5 * unlabeled / moving
    mapped = space.project(effects)
    products = mapped @ mapped.T + variance / SPREAD * torch.eye(len(mapped)).to(mapped)
    by_mix = torch.linalg.solve(products, mapped @ space.project(gap[None])[0]) @ effects
    shift = by_mean + by_mix + mean_variance / variance * (gap - by_mix)
    return replace(others, means=others.means + shift)
