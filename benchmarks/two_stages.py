"""What each stage adds when labels are few: python benchmarks/two_stages.py [DATA] [SEEDS]

Twenty sites hold three classes each, and 15 labels. Pretraining is the recipe fedsc-mnist's, whose
rate did better than 0.1 and 1 on MNIST's validation data. Training alone takes the best of three in
each run.
"""

import statistics
import sys

import fedkin
from fedkin.config import read_config

RATES = (0.01, 0.05, 0.25)
# Secure sums would fix the contexts early.
QUICK = {"privacy": fedkin.Privacy(secure=False)} | {
    "evaluate": fedkin.Evaluate(every=0, probe_examples=500, draws=1),
    "progress": False,
}


def alone_and_federated(sites: fedkin.Federation, model: object, seed: int) -> list[float]:
    def scores(method: fedkin.core.Method) -> dict:
        result = fedkin.train(method, sites, model=model, rounds=100, seed=seed, **QUICK)
        return result.report["personalize"]

    tried = [scores(fedkin.Local(lr=lr, local_steps=40)) for lr in RATES]
    alone = max(tried, key=lambda each: each["validation_accuracy"])
    return [alone["accuracy"], scores(fedkin.Search())["accuracy"]]


def main(name: str = "mnist", seeds: str = "3") -> None:
    recipe, rows = read_config("fedsc-mnist", {}), []
    method, rounds = recipe.pretrain.method, recipe.pretrain.rounds
    data = fedkin.load(name, size=recipe.data.size)
    for seed in range(int(seeds)):
        sites = fedkin.split(
            data, 20, fedkin.Classes(3), labels_per_site=15, validation=0.1, seed=seed
        )
        shared = fedkin.train(method, sites, model=recipe.model, rounds=rounds, seed=seed, **QUICK)
        rows.append(
            [
                score
                for model in ("linear", shared.with_head())
                for score in alone_and_federated(sites, model, seed)
            ]
        )
    titles = "Alone on pixels", "Personalization only", "Pretraining only", "Both"
    for title, scores in zip(titles, zip(*rows, strict=True), strict=True):
        print(
            f"{title:22} {statistics.fmean(scores):.1f}   ({', '.join(f'{s:.1f}' for s in scores)})"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
