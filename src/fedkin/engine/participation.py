"""Who takes part in a round. It depends on the seed alone, so it can be counted in advance."""

from fedkin.core import Key


def how_many(sites: int, participation: float) -> int:
    return max(1, round(participation * sites))


def participants(able: list[int], participation: float, stage: Key, round: int) -> list[int]:
    count = how_many(len(able), participation)
    if count == len(able):
        return able
    rng = (stage / "participants" / round).generator()
    return sorted(rng.choice(able, count, replace=False).tolist())
