import torch

from fedkin.core import Key


def test_draws_depend_on_the_whole_path_and_nothing_else():
    def draw(key):
        return key.generator().integers(1 << 62)

    assert draw(Key(0) / "a" / 1) == draw(Key(0, "a", 1))
    keys = [Key(0, "a", 1), Key(0, "a", "1"), Key(0, "a1"), Key(1 << 32, "a", 1), Key(0, 1, "a")]
    assert len(set(map(draw, keys))) == len(keys)


def test_seeding_torch_leaves_the_global_stream_alone():
    before = torch.get_rng_state()
    draws = []
    for _ in range(2):
        with Key("x").seeding_torch():
            draws.append(torch.rand(3))
    assert torch.equal(*draws)
    assert torch.equal(before, torch.get_rng_state())
