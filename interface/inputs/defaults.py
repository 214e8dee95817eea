"""The defaults, limits and choices that a command's help shows without loading the function behind it."""

SEED = 1
REPLICATES = 500  # of a predictive check
MAX_SAMPLES, REPORT_SAMPLES = 20_000, 10_000  # in each replicate
SUBJECTS = 1000  # on a regimen
SAMPLES, SEARCHES, MOST_SAMPLES = 1000, 100, 100_000  # of bootstrap and stability
PARTICLES, GENERATIONS, FEWEST, MOST = 10, 8, 5, 1000  # of identify's swarm
METHODS = ("saem", "importance", "quadrature")  # of the marginal likelihood
TARGETS = ("nonmem", "nlmixr2", "mrgsolve", "pharmpy")
