"""Seeds. Nothing touches the global generator."""

from zlib import crc32

import numpy as np

type Seed = int | np.random.Generator | np.random.SeedSequence | None


def normalize_seed(seed: Seed) -> int:
    """Return ``seed`` as a serializable nonnegative integer; None gives a random one."""
    if isinstance(seed, int | np.integer) and seed >= 0:
        return int(seed)
    return int(np.random.default_rng(seed).integers(2**63))


def create_generator(seed: Seed, *purpose: str | int) -> np.random.Generator:
    """Return a generator for ``seed`` that is independent of those for any other ``purpose``."""
    key = tuple(crc32(part.encode()) if isinstance(part, str) else part for part in purpose)
    return np.random.Generator(
        np.random.SFC64(np.random.SeedSequence(normalize_seed(seed), spawn_key=key))
    )
