"""FedSC on a frozen encoder: the exact optimum of the spectral loss, from one exchange."""

import math
from typing import ClassVar, Literal

import torch
from torch import Tensor, nn
from torch.linalg import solve_triangular
from torch.nn.functional import normalize, pad

from fedkin.core import Inputs, Site, Sites, State, Weights, on_site, statistic
from fedkin.core.releases import Allowance, Protection, Shape
from fedkin.core.settings import NonNegative, Positive
from fedkin.core.state import Values
from fedkin.core.sum_method import SumMethod
from fedkin.objectives.spectral import Spectral


def _shape(method: "LinearFedSC", inputs: Inputs) -> Shape:
    return 2, method.parts, method.width + 1, method.width + 1


MATRICES = statistic(sized=_shape, sensitivity=math.sqrt(2), crowd="products")


class LinearFedSC(SumMethod):
    """This is FedSC (Jing, Yu, Zhang and Zhang, ICML 2024) for a linear map of frozen features.

    Let a and b be the features of an image and of one view of it, each with a 1 appended. The
    spectral loss of the pooled data then depends on two means alone::

        R = mean(a a' + b b') / 2        R+ = mean(a b' + b a') / 2

    Its optimum solves R+ v = w R v with v'Rv = 1, and scales each v by the square root of its w.
    So it keeps the directions in which an image and its view agree.

    Leaves a site: the means of s s' and t t', where s = (a + b) / 2 and t = (a - b) / 2. R is their
    sum and R+ their difference. Unlike R+ they are positive semi-definite, so `[privacy]` covers
    both at the cost of one matrix: a sensitivity of sqrt(2) / n, where R+ alone has 2 / n.
    Before `class-totals` nothing leaves, unless `shared` is true. Otherwise the default is a crowd
    total. If there are too few images for that, they stay too, and the learnt part is all zeros.

    Departures: a ridge steadies R, and a higher power of w favours the directions that agree best.
    Each part of the encoder's last depth is scaled to unit length and has its own map. All features
    also go on as they were, so that the next stage can weigh them against the learnt ones.
    """

    name: ClassVar[str] = "fedsc-linear"
    protected_by: ClassVar[Literal["crowd"]] = "crowd"
    tunable: ClassVar[tuple[str, ...]] = ("ridge", "power")

    objective: Spectral = Spectral()
    """The spectral loss. Its settings are for gradient steps, and change nothing here."""
    ridge: Positive = 0.5
    """What is added to the diagonal of R, as a multiple of the features' mean variance."""
    power: NonNegative = 3.0
    """Each direction is scaled by its eigenvalue to this power. The loss's optimum has 0.5."""
    shared: bool | None = None
    """Whether the sites learn one map together. If not, nothing leaves them in this stage. Default:
    true, unless class-totals follows, which solves FedSC at each site and reads no shared map."""

    @property
    def is_silent(self) -> bool:
        return self.shared is False

    @property
    def feature_views(self) -> int:
        return 1

    def layers(self, features: int, classes: int) -> dict[str, nn.Module]:
        widths = self.inputs.parts or (features,)
        return {"encoder": SpectralMap(self.parts, self.width, widths[self.parts :])}

    @property
    def parts(self) -> int:
        """How many the encoder's last depth has."""
        return self.inputs.depths[0] if self.inputs.depths else len(self.inputs.parts) or 1

    @property
    def width(self) -> int:
        """That of each of those parts."""
        return self.inputs.parts[0] if self.inputs.parts else self.inputs.features

    def protection(self, rounds: int) -> Protection:
        return Protection("matrices", 1.0, None, range(1, 2))

    def allowances(self) -> dict[str, Allowance]:
        return {"matrices": Allowance(1.0, 1)}

    def fit(self, state: State, sites: Sites) -> State:
        weight = state.model.params["encoder.weight"]
        shared = None if self.is_silent else sites.mean(self.share, sites.sizes)
        if shared is None or not len(shared.sites):  # or too few images for a crowd
            return State(model=state.model.map(torch.zeros_like))
        pooled = shared.matrices
        alike, unlike = without_negative_eigenvalues((pooled + pooled.mT).cpu().double() / 2)
        values, vectors = spectral_optimum(alike + unlike, alike - unlike, self.ridge)
        # The first direction is the constant, which agrees perfectly and tells nothing.
        kept = slice(1, 1 + weight.shape[-1])
        relative = values[:, kept] / values[:, 1:2].clamp(min=1e-12)
        directions = vectors[..., kept] * relative[:, None] ** self.power
        return State(model=Weights({"encoder.weight": directions[None].to(weight)}))

    @on_site(releases={"matrices": MATRICES}, batched=False)
    def share(self, site: Site) -> Values:
        """The site's two means. One image adds matrices whose joint Frobenius norm is at most 1."""
        total = torch.zeros(_shape(self, self.inputs), device=site.sizes.device)
        for batch in site.records():
            views = batch.views(2)[0][..., : self.parts * self.width]
            a, b = homogeneous(views.where(views.isfinite(), 0), self.parts) / math.sqrt(2)
            halves = torch.stack([a + b, a - b]).transpose(1, 2) / 2
            total = total + (batch.shares[0, :, None] * halves).mT @ halves
        return {"matrices": total[None] / math.sqrt(self.parts)}


class SpectralMap(nn.Module):
    """Puts one part, learnt from the first ``parts``, in front of those and any ``others``."""

    learnt_parts = 1

    def __init__(self, parts: int, width: int, others: tuple[int, ...] = ()) -> None:
        super().__init__()
        self.parts = (width,) * (parts + 1) + others
        """The widths of the output's parts."""
        directions = math.ceil(width / parts)
        self.weight = nn.Parameter(torch.eye(width + 1, directions).repeat(parts, 1, 1))

    def forward(self, features: Tensor) -> Tensor:
        mapped = features[:, : len(self.weight) * self.parts[0]]
        rows = homogeneous(mapped, len(self.weight)).transpose(0, 1)
        learnt = normalize(rows @ self.weight, dim=2).permute(1, 2, 0).flatten(1)
        return torch.cat([learnt[:, : self.parts[0]], features], 1)


def homogeneous(features: Tensor, parts: int) -> Tensor:
    """Scales each part to unit length, and appends a 1 to it: [..., parts, width + 1]."""
    return pad(normalize(features.unflatten(-1, (parts, -1)), dim=-1), (0, 1), value=1.0)


def spectral_optimum(correlation: Tensor, agreement: Tensor, ridge: float) -> tuple[Tensor, Tensor]:
    """Solves R+ v = w (R + ridge) v. Returns w, falling and at least 0, and each v as a column.

    The last coordinate is the constant one. It gets no ridge, so the other directions are centred.
    """
    moments, sums, count = (
        correlation[..., :-1, :-1],
        correlation[..., :-1, -1],
        correlation[..., -1:, -1].clamp(min=1e-12),
    )
    variance = (moments.diagonal(dim1=-2, dim2=-1) - sums.square() / count).mean(-1, keepdim=True)
    added = pad((ridge * variance).expand_as(sums), (0, 1)).clamp(min=1e-12)
    root = torch.linalg.cholesky(correlation + added.diag_embed())
    half = solve_triangular(root, agreement, upper=False)
    values, vectors = torch.linalg.eigh(solve_triangular(root, half.mT, upper=False))
    return values.flip(-1).clamp(min=0), solve_triangular(root.mT, vectors, upper=True).flip(-1)


def without_negative_eigenvalues(matrices: Tensor) -> Tensor:
    """Returns the nearest positive semi-definite matrices, which noise and rounding can spoil."""
    values, vectors = torch.linalg.eigh(matrices)
    nearest: Tensor = vectors * values.clamp(min=0)[..., None, :] @ vectors.mT
    return nearest
