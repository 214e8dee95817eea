"""The integrand in u = C⁻¹η, with C C' = Ω, where the prior is standard normal however small a variance is.

Arrays run over subjects G, a mixture's parts K, etas n and draws S, in that order.
"""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from mflc.runtime.arrays import Floats, Integers
from mflc.runtime.engine import machine as at
from mflc.runtime.sampling.sampler import Mixture, Sampler

_BATCH = 8000  # draws at a time, which stay in the processor's cache


class Whitened:
    """At one value of the population parameters."""

    def __init__(self, sampler: Sampler, x: Floats) -> None:
        self.sampler, self.x = sampler, x
        self.mean, factor = sampler.problem.prior(x)
        self.factor = np.nan_to_num(np.tril(factor), nan=1.0)  # the sampler gives no likelihood if Ω is not definite
        self.inverse, self.log_volume = np.linalg.inv(self.factor), np.log(self.factor.diagonal()).sum()

    @cached_property
    def slopes(self) -> Floats:
        """Of C, by coordinate."""
        self.sampler.perform(at.GRADIENTS, self.x, np.zeros(0, np.int64), np.zeros((0, len(self.factor), 0)))
        return self.sampler.problem.machine.factor_slopes.copy()

    def points(self, subjects: Integers, u: Floats) -> Floats:
        return self.mean[subjects, :, None] + self.factor @ u

    def parts(self, mixture: Mixture, subjects: Integers) -> tuple[Floats, Floats]:
        count = mixture.counts[subjects[0]]
        centres = (mixture.centres[subjects, :count] - self.mean[subjects, None]) @ self.inverse.T
        return centres, self.inverse @ mixture.roots[subjects, :count]

    def joint(self, task: int, subjects: Integers, u: Floats) -> tuple[Floats, Floats]:
        """The logarithm of the integrand, and the sampler's answer."""
        densities = self.sampler.perform(task, self.x, subjects, self.points(subjects, u))
        return log_integrand(densities, u), densities


def log_integrand(densities: Floats, u: Floats) -> Floats:
    """Less n log(2π)/2, from the sampler's answer."""
    logarithms: Floats = -(densities[:, 0] + np.einsum("gns,gns->gs", u, u)) / 2
    return logarithms


def normal_densities(u: Floats, centres: Floats, roots: Floats) -> Floats:
    """[G, K, S] log densities, less n log(2π)/2."""
    z = np.linalg.inv(roots) @ (u[:, None] - centres[..., None])
    logarithms: Floats = -np.einsum("gkns,gkns->gks", z, z) / 2 - np.linalg.slogdet(roots)[1][..., None]
    return logarithms


def normalised(logarithms: Floats) -> tuple[Floats, Floats]:
    """Along the second axis: the shares of the sum of the exponentials, and its logarithm."""
    top = logarithms.max(axis=1, keepdims=True)
    shares = np.exp(np.maximum(logarithms - np.maximum(top, -1e300), -200))  # what underflows is slow
    total = shares.sum(axis=1, keepdims=True)
    return shares / total, (top + np.log(total))[:, 0]


def batches(kinds: Integers, subjects: Integers, draws: Integers) -> Iterator[Integers]:
    """Subjects of one kind, few enough at a time to keep arrays small."""
    for kind in sorted(set(kinds[subjects].tolist())):
        alike = subjects[kinds[subjects] == kind]
        yield from np.array_split(alike, min(len(alike), 1 + len(alike) * int(draws[alike[0]]) // _BATCH))
