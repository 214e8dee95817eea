"""The memory that Python and the compiled driver share for one model and one dataset."""

import ctypes
from typing import TYPE_CHECKING, Any

import numpy as np

from mflc.runtime.arrays import Floats, Integers

# Registers at fixed places. The variables follow: all etas, then the thetas that need directions of their own.
ZERO, STEP, CLOCK, TOTAL, CARRY, SPREAD, GAP, CORNER = range(8)
CONTROL = CORNER + 3
REPORT = CONTROL + 4
VARIABLES = REPORT + 3

# Rows of the wiring table. A row is a kernel's address (0 if the model has none), then the places of its slots.
CALLS = (
    *("", "prepare", "reset", "decay", "feed", "steady", "to_amounts", "from_amounts", "observe"),
    *("explicit", "stiff", "explicit_drained", "stiff_drained"),
)
PREPARE, RESET, DECAY, FEED, STEADY, TO_AMOUNTS, FROM_AMOUNTS, OBSERVE = range(1, 9)
EXPLICIT, STIFF, EXPLICIT_DRAINED = range(9, 12)
INPUT_CALLS = ("bolus", "bolus_corner", "infusion_corner", "explicit_forcing", "stiff_forcing")
BOLUS, BOLUS_CORNER, INFUSION_CORNER, EXPLICIT_FORCING, STIFF_FORCING = range(5)
DOSE = 4  # plus the record's Delivery, 1 to 5
FIRST_INPUT, PER_INPUT = len(CALLS), 10

# Columns of `rows`, of `events` and of `series`.
TIME, INTERVAL = range(2)
DELIVERY, INPUTS, REPEATS, STEADY_STATE, EMPTIES, LIKELIHOOD, CHANGES, OCCASION = range(8)
INPUT, RECORD, STARTED, STOPPED, LAST, OLDEST = range(6)

# How an optimiser's coordinate gives a theta.
LINEAR, LOG, LOGIT, VARIANCE = range(4)
SMALLEST_SD = 1e-3  # as a share of a variance's scale

SET_POPULATION, PREDICT, EVALUATE, MINIMISE = range(4)
DENSITIES, GRADIENTS, FISHERS, ITERATE = range(4)  # the sampler's tasks
CONVERGED, STALLED, EXHAUSTED, OUTCLASSED, FAILED = range(5)

if TYPE_CHECKING:  # a type checker would accept any attribute of a Structure
    _Words = object
else:
    _Words = ctypes.Structure


class Machine(_Words):
    """Arrays are C-contiguous and set once. Below, N counts subjects, n etas, m variables and p coordinates."""

    # Registers and kernels
    values: Floats
    taylor: Floats
    stride: int
    directions: int  # in this pass
    wiring: Integers
    calls: int  # the rows after the inputs' compute the individual parameters; the outputs' likelihoods follow these
    positive: Integers  # the registers of clearances, volumes and times, which cannot be negative
    n_positive: int
    inputs: int
    timed: Integers  # by input: whether the model decides when it starts or stops
    state: int  # the first register of each block
    saved: int  # two more copies of the state
    rates: int
    forcing: int
    kappas: int  # those of the present occasion
    doses: int
    observations: int
    states: int  # the sizes of blocks
    chained: int
    dose_size: int
    observation_size: int
    channels: int
    iov_etas: int  # by occasion
    iiv_etas: int

    # The study
    subjects: int
    starts: Integers
    rows: Floats
    events: Integers
    dose_scales: Floats

    # One subject's history
    series: Integers  # a dose with its repeats, for one input
    live: Integers  # the series that are not over
    n_series: int
    n_live: int
    first_live: int  # earlier ones are set aside while a steady state is sought
    now: float
    clock: int  # the register that holds the derivatives of `now`
    step_is_fixed: int
    infusing: int
    chain_is_filled: int
    gap: float
    corner_width: float  # as a share of the delay; 0 leaves corners sharp
    fired: int  # the latest event, and the next: 2 * series for a start, 1 more for a stop
    fired_time: float
    pending: int
    pending_time: float
    step_size: float
    is_stiff: int
    monodromy: Floats  # [states + 1, states]
    broken: int
    scored: int

    # The conditional mode
    etas: int
    variables: int
    places: Integers  # [m, m]: where in `taylor` the direction a + b lies
    eta_directions: int
    all_directions: int
    with_gradient: int
    interaction: int
    laplace: int
    mode_tolerance: float
    noise: float  # in a subject's objective, from the ODE solver
    convex: int  # the Hessian at the point is positive definite
    stuck: int  # at a jump of ℓ, where the last step means nothing
    eager: int  # the first guess is likely to be the mode already
    warm: int
    probing: int  # only new modes are wanted, so a subject who nears the familiar one gets an infinite objective
    familiar: Floats  # [N, n]
    reach: Floats  # the longest step in each eta
    point: Floats  # [n]: eta plus its shift
    origin: Floats
    mean: Floats  # [N, n]: the shifts
    slope: Floats  # half the gradient
    newton: Floats
    pull: Floats
    traces: Floats  # [m]
    curvature: Floats  # [n, n]: half the Hessian, then its Cholesky factor
    information: Floats
    inverse: Floats
    modes: Floats  # [2 N, n, m + 2]: half the data's Hessian and gradient, and the mode, as accepted and on trial
    accepted: int  # 0 or N
    objectives: Floats
    predictions: Floats

    # The population
    size: int
    x: Floats
    previous: Floats
    lower: Floats
    upper: Floats
    links: Integers
    scales: Floats
    shifts: Integers  # [terms, 2]: an eta and a coordinate
    shift_weights: Floats  # [N, terms]
    n_shifts: int
    cells: Integers  # [n, n]: the coordinate of an element of Ω's Cholesky factor, or -1 where Ω's is given
    given: Floats
    eta_scales: Floats
    factor: Floats
    factor_inverse: Floats
    precision: Floats
    log_determinant: float
    moments: Floats  # [N + 1, n, n]: derivatives by the precision matrix, and their sum
    scores: Floats  # [N + 1, p]: each subject's gradient, and their sum
    factor_slopes: Floats  # [p, n, n]
    first_cell: int

    # The optimiser
    ofv: float
    tolerance: float
    to_beat: float
    known: Floats  # [n_known, p + 1]: optima, each with its OFV
    n_known: int
    jumps: int
    patience: int  # the evaluations after which the tolerance begins to widen
    budget: int
    evaluations: int
    work: int
    hessian: Floats
    reduced: Floats
    gradient: Floats
    direction: Floats
    product: Floats
    first_curvature: Floats
    cancelled: Integers

    # Sampling, which is a program of its own. Its directions are the thetas, the etas, then pairs of thetas.
    n_owners: int
    owners: Integers  # subjects
    n_draws: int  # of each
    draws: Floats  # [n_owners, n, n_draws]: points, or the chains' states
    densities: Floats  # [n_owners, 1 or m + 1, n_draws]: -2 log p(data | point), then its gradient
    fishers: Floats  # [n_owners, n, n]
    theta_directions: int
    iterations: int
    gains: Floats  # by iteration
    normals: Floats  # [iterations * N * n_draws, 2, n]
    uniforms: Floats  # [iterations * N * n_draws, 4]
    trace: Floats  # [iterations, p]
    n_guides: int
    guides: Floats  # [N * n_guides, n + 1, n]: D, then b, of a stand-in exp(b'φ - φ'Dφ/2) for the likelihood
    shares: Floats  # [N, n_guides]
    proposals: Floats  # [n_guides, n + 2, n]: a precision's factor, the mean, and the weight

    def __init__(self) -> None:
        self._words = _WORDS.from_address(ctypes.addressof(self))  # type: ignore[arg-type]

    def pointer(self) -> Any:
        """Valid while the machine lives."""
        return self._words


class _Array:
    """Setting one writes its address and shape to the machine's words. Reading finds it in the instance's dict."""

    def __init__(self, name: str, kind: Any, place: int) -> None:
        self.name, self.type, self.place = name, np.float64 if kind is Floats else np.int64, place

    def __set__(self, machine: Machine, value: Any) -> None:
        array = vars(machine)[self.name] = np.ascontiguousarray(value, self.type)
        machine.pointer()[self.place : self.place + array.ndim] = (array.ctypes.data, *array.shape[1:])


# Each field has three words: a scalar, or an array's address and its second and third dimension.
LAYOUT: dict[str, tuple[Any, int]] = {
    name: (kind, 3 * i) for i, (name, kind) in enumerate(Machine.__annotations__.items())
}
_WORDS: Any = ctypes.c_int64 * (3 * len(LAYOUT))


def _lay_out(structure: Any) -> None:
    fields: list[tuple[str, Any]] = []
    for name, (kind, _) in LAYOUT.items():
        fields += (name, ctypes.c_double if kind is float else ctypes.c_int64), (f"{name} shape", ctypes.c_int64 * 2)
    structure._fields_ = fields
    for name, (kind, place) in LAYOUT.items():
        if kind not in (int, float):
            setattr(structure, name, _Array(name, kind, place))


_lay_out(Machine)
