"""Orders for an epoch, other than a plain permutation. Each takes every sample once."""

import numpy as np


class InBlocks:
    """Blocks of `size` neighbours are shuffled whole, so that a disk reads each in sequence. It is read by slices."""

    def __init__(self, samples: int, size: int, generator: np.random.RandomState) -> None:
        count = samples // size
        self.samples = samples
        self.size = size
        self.starts = size * np.append(generator.permutation(count), count)  # a partial block comes last
        self.shift = generator.randint(samples) if size > 1 else 0  # each epoch cuts at other places

    def __getitem__(self, places: slice) -> np.ndarray:
        block, within = np.divmod(np.arange(places.start, places.stop), self.size)
        return (self.starts[block] + within + self.shift) % self.samples


def by_identity(identities: np.ndarray, size: int, generator: np.random.RandomState) -> np.ndarray:
    """In runs of `size` that share an identity. An identity's last run may be shorter."""
    shuffled = generator.permutation(len(identities))
    grouped = shuffled[np.argsort(identities[shuffled], kind="stable")]
    within = np.arange(len(grouped)) - np.searchsorted(identities[grouped], identities[grouped])
    runs = np.cumsum(within % size == 0) - 1
    return grouped[np.argsort(generator.permutation(runs[-1] + 1)[runs], kind="stable")]
