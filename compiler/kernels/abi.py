"""What kernels and the driver agree on.

    void kernel(double *values, double *taylor, i64 stride, i64 directions, i64 *wiring, double *row, i64 at)

A register holds a jet. Its value is `values[register]`. Its derivatives along LANES directions at a time are
`taylor[chunk][register][order - 1][lane]`, with chunks `stride` doubles apart. `wiring` gives the first register of
each of the kernel's slots, or the slot's column in `row`. With no directions, a kernel computes values alone.
"""

from mflc.compiler.kernels.native import has_wide_vectors

LANES = 8 if has_wide_vectors() else 4
WIDTH = 2 * LANES  # of a register in one chunk
MOVING = "slot"  # the one block whose place is the argument `at`: a dose's or an observation's registers

# A dose's registers. The parameters of an input's density follow, as they were when the dose was given.
START, STOP, AMOUNT, RATE, SHAPE = range(5)

# An observation's registers: the prediction, then up to two quantities q with weights w for the information matrix
# Σ w ∇q ∇q'. The first q overwrites the prediction. FOCE without interaction adds the prediction at zero etas.
PREDICTED, WEIGHT, TYPICAL = 0, 1, 4

LEAST_MEAN = 1e-12  # of a count, and the least probability of either outcome of a trial

# The registers that control an ODE step.
FRACTION, DONE, TOLERANCE, DOSE_SCALE = range(4)  # read by the kernels
ERROR, STIFFNESS, REMAINING = range(3)  # written by them
FORCING_NODES = 6
