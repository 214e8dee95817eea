"""The outcome of fitting one model. A failed fit is a value with a cause."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from mflc.compiler.model import Model
from mflc.grammar.diagnostic import Diagnostic

Effort = Literal["screen", "local", "global"]


@dataclass(frozen=True, eq=False)
class Estimate:
    model: Model  # as fitted: with the references learnt from the data, and settings at the estimates
    ofv: float  # NONMEM's, without n log 2π; infinite if the fit failed
    converged: bool
    failure: str | None  # why there is no usable fit, or why it did not converge
    parameters: Mapping[str, float]
    fixed: frozenset[str]
    random_class: frozenset[str]  # estimated parameters that cost log(subjects) in the mixed BIC
    n_subjects: int
    n_observations: int
    jacobian: float = 0.0  # added to the OFV, this gives that of the untransformed DV (2 Σ log DV under LTBS)
    etas: Mapping[str, NDArray[np.float64]] = field(default_factory=dict)  # by name, one value for each of Study.ids
    subject_ofvs: NDArray[np.float64] = field(default_factory=lambda: np.empty(0))
    starts: int = 0
    evaluations: int = 0
    warnings: tuple[Diagnostic, ...] = ()
    ofv_error: float | None = None  # the Monte Carlo standard error of an OFV that was sampled
    levels: Mapping[int, float] = field(default_factory=dict)  # by DVID, the geometric mean of the positive samples


def estimated(estimate: Estimate) -> frozenset[str]:
    return frozenset(estimate.parameters) - estimate.fixed
