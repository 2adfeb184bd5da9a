"""Made-up signals, whose class lies in one known thing."""

import numpy as np

CLASSES = np.array(["a", "b"])


def waves(telling, count, seed=0, channels=2, steps=64):
    """Returns noisy windows and their classes. Only the first channel tells them apart."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 2
    x, time, side = rng.normal(size=(count, channels, steps)), np.arange(steps), labels[:, None]
    phase = rng.uniform(0, 2 * np.pi, (count, 1))
    if telling == "frequency":
        x[:, 0] += 2 * np.sin(2 * np.pi * (0.08 + 0.06 * side) * time + phase)
    elif telling == "shape":  # a tooth that rises or falls, which have the same spectrum
        along = (time - rng.integers(4, steps - 20, (count, 1))) / 16
        x[:, 0] += 12 * ((along > 0) & (along < 1)) * np.where(side, along, 1 - along)
    elif telling == "level":
        x[:, 0] += 1.5 * side
    elif telling == "spread":
        x[:, 0] *= 1 + side
    return x, CLASSES[labels]


def write_waves(folder, telling="frequency", count=32, sites="abc", change=lambda x: x, **shape):
    """Writes a file for each site, and returns their folder."""
    (folder / "sites").mkdir(parents=True, exist_ok=True)
    for seed, site in enumerate(sites, 1):
        x, y = waves(telling, count, seed, **shape)
        np.savez(folder / f"sites/{site}.npz", x=change(x), y=y)
    return folder / "sites"


def cut(recording, steps, stride):
    """Returns the windows of [channels, time]."""
    windows = np.lib.stride_tricks.sliding_window_view(recording, steps, 1)[:, ::stride]
    return windows.transpose(1, 0, 2).copy()
