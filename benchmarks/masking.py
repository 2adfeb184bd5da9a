"""Times one site's encoding and masking of a model, beside drawing as many plain random integers.

    python benchmarks/masking.py [MILLIONS_OF_VALUES [SITES]]

The plain form adds one array of NumPy's random integers for each peer, which is the least that
pairwise masks take. It needs the extra `deploy`.
"""

import sys
import time
from collections.abc import Callable

import numpy as np
import torch

from common import ratio, show
from fedkin.core import MODEL, Weights, on_site
from fedkin.core.calls import Call, SumTerms
from fedkin.core.state import Values
from fedkin.deploy.protocol import masked_replies
from fedkin.privacy import masks
from fedkin.privacy.encoding import decode, encode

TENSORS, REPEATS = 60, 3


@on_site(releases={"model": MODEL})
def train(site: object) -> Values:
    raise NotImplementedError  # only its declaration is needed


def fedkins(names: list[str]) -> tuple[Call, Callable[[str, Weights], Values]]:
    """Returns a call for the mean of all sites' models, and what gives a site's masked reply."""
    keys = {name: masks.new_key() for name in names}
    public = {name: masks.public_key(key) for name, key in keys.items()}
    terms = SumTerms(groups=[names], by_size=False, is_mean=True, sizes=dict.fromkeys(names, 1))
    call = Call("pretrain", 1, train, terms=terms)

    def reply(site: str, model: Weights) -> Values:
        encoded = masked_replies.with_check(encode(call, [site], {"model": model}))
        masks.Masks(site, keys[site], public).add_to(encoded.values(), names, b"benchmark")
        return masked_replies.packed(call, encoded, {})

    return call, reply


def plain(arrays: list[np.ndarray], sites: int) -> list[np.ndarray]:
    masked = [np.rint(array * 2**20).astype(np.int32).view(np.uint32) for array in arrays]
    for peer in range(sites - 1):
        rng = np.random.default_rng(peer)
        for array in masked:
            array += rng.integers(2**32, size=array.shape, dtype=np.uint32)
    return masked


def error_of_the_mean(models: dict[str, Weights]) -> float:
    """Returns the largest error in the mean of these sites' masked models."""
    call, reply = fedkins(list(models))
    total = masked_replies.unmasked(call, [reply(*each) for each in models.items()])
    mean = decode(
        MODEL.encoding, [total["model"]], next(iter(models.values())).map(torch.Tensor.double)
    )
    exact = torch.cat([model.flat().double() for model in models.values()]).mean(0)
    return float((mean.flat() - exact).abs().max())


def random_model(values: int) -> Weights:
    return Weights({str(at): torch.randn(1, values // TENSORS) / 10 for at in range(TENSORS)})


def processor_seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def main(millions: float = 11, sites: float = 10) -> None:
    torch.set_num_threads(1)
    names = [f"site-{number}" for number in range(int(sites))]
    error = error_of_the_mean({name: random_model(60_000) for name in names})
    model, (_, reply) = random_model(int(millions * 1e6)), fedkins(names)
    arrays = [tensor.numpy() for _, tensor in model.items()]
    works = (lambda: reply(names[0], model), lambda: plain(arrays, len(names)))
    ours, theirs = zip(*([*map(processor_seconds, works)] for _ in range(REPEATS)), strict=True)
    print(f"{millions:g} million values, {len(names)} sites, in processor time:")
    show("fedkin", f"{np.median(ours):.2f} s", f"largest error of the mean {error:.0e}")
    show(
        "plain",
        f"{np.median(theirs):.2f} s",
        f"{ratio(list(theirs), list(ours)):.1f} times as long",
    )


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
