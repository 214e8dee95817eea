"""The figures of docs/design.md."""

import time
from dataclasses import replace

import click
import numpy as np
import pandas as pd
from scipy import special

import mflc

EMAX = "B1 * (1 - DOSE / (DOSE + B2))"
FORMULAS = {2: EMAX, 3: EMAX + " + B3 * DOSE", 4: EMAX + " + B3 * DOSE + B4"}
MEDIANS, VARIANCE = np.array([1, 0.5, 1]), 0.09
REFERENCE = pd.DataFrame({"ID": 1, "SUBJECTS": 20, "TIME": [1, 2, 3], "DOSE": [0, 0.4, 0.7], "SAMPLES": 30})
# Doses and counts, as `tables` finds them
FOUND = {2: ([0, 0.459, 0.5], [28, 1, 61]), 3: ([0, 0.306, 1], [26, 47, 17]), 4: ([0, 0.31, 1], [30, 40, 20])}


def spec(size, factor=""):
    text = f"PREDICTION({factor}EXP({FORMULAS[size]})); ERROR(POISSON)\n"
    for k in range(1, size + 1):
        typical = f"INIT(POP_B{k}, {MEDIANS[k - 1]}); IIV(B{k}, EXP)" if k < 4 else "THETA(POP_B4, 0); FIX(POP_B4, 0)"
        text += f"PARAMETER(B{k}); {typical}; INIT(IIV_B{k}, {VARIANCE})\n"
    return text + "IIV(B4, ADD)" * (size == 4)


def designs(size):
    doses, samples = FOUND[size]
    return {"reference": REFERENCE, "optimised": REFERENCE.assign(DOSE=doses, SAMPLES=samples)}


def means(etas, design):
    """Of each subject's summed counts, written without mflc."""
    full, dose = np.pad(etas, ((0, 0), (0, 4 - etas.shape[1])))[..., None], design.DOSE.to_numpy()
    b1, b2, b3 = (MEDIANS[k] * np.exp(full[:, k]) for k in range(3))
    logarithm = b1 * (1 - dose / (dose + b2)) + b3 * dose * (etas.shape[1] > 2) + full[:, 3]
    return design.SAMPLES.to_numpy() * np.exp(logarithm)


def scores_of(counts, size, design, random, block=4000):
    """Means over draws from the prior, weighted by the likelihood. A rare subject needs more draws, up to 600,000."""
    typical, saturated = min(size, 3), (special.xlogy(counts, counts) - counts).sum(axis=1)
    data = np.column_stack([counts, np.ones(len(counts)), -saturated]).astype("f4")
    sums, largest = np.zeros((len(counts), 1 + typical + size)), np.full(len(counts), 1e-30)
    for _ in range(150):
        if not len(own := np.flatnonzero(sums[:, 0] < 80 * largest)):
            break
        etas, ones = random.normal(0, VARIANCE**0.5, (block, size)), np.ones(block)
        mean = means(etas, design)
        terms = np.vstack([np.log(mean).T, -mean.sum(axis=1), ones]).astype("f4")
        known = [ones, etas[:, :typical] / VARIANCE / MEDIANS[:typical], (etas**2 / VARIANCE - 1) / 2 / VARIANCE]
        known = np.column_stack(known).astype("f4")
        for part in np.array_split(own, 1 + len(own) // 30):
            weights = data[part] @ terms
            np.exp(np.maximum(weights, -80, out=weights), out=weights)
            sums[part] += weights @ known
            largest[part] = np.maximum(largest[part], weights.max(axis=1))
    return sums[:, 1:] / sums[:, :1]


def monte_carlo(size, design, batches=25, subjects=4000):
    """Both integrals by plain draws. Two independent estimates of each score keep their noise out of its square."""
    random, matrices = np.random.default_rng(size), []
    for _ in range(batches):
        counts = random.poisson(means(random.normal(0, VARIANCE**0.5, (subjects, size)), design))
        scores = [scores_of(counts, size, design, random) for _ in range(2)]
        matrices.append(10 * (scores[0].T @ scores[1] + scores[1].T @ scores[0]) / subjects)
    matrix = np.mean(matrices, axis=0)
    shares = np.einsum("ab,kab->k", np.linalg.inv(matrix), matrices) / len(matrix)
    return np.linalg.det(matrix) ** (1 / len(matrix)), shares.std() / batches**0.5


main = click.Group(help=__doc__)


@main.command()
def accuracy():
    """Each integrator's criterion against plain Monte Carlo."""
    for size in FORMULAS:
        for name, design in designs(size).items():
            truth, error = monte_carlo(size, design)
            print(f"{size} etas, {name}: Monte Carlo {truth:.1f} ± {error:.1%}")
            for integrator in ("quadrature", "sparse"):
                result = mflc.design(spec(size), design=design, integrator=integrator)
                setups = [replace(result.setup, rule=replace(result.setup.rule, level=4, seed=k)) for k in range(2, 18)]
                began = time.process_time()
                fixed = result.setup.criterion(np.mean([own.matrices([result.plan])[0] for own in setups], axis=0))
                each = (time.process_time() - began) / len(setups)
                print(f"  {result.criterion / truth - 1:+.1%} by {result.method};", end=" ")
                print(f"at level 4 {fixed / truth - 1:+.1%}, in {1000 * each:.1f} ms")


def search(size, optimise, integrator, optimiser):
    began = time.process_time()
    options = {"integrator": integrator, "optimiser": optimiser, "level": 4, "draws": 1000, "dose_range": (0, 1)}
    best = mflc.design(spec(size), design=REFERENCE, optimise=optimise, workers=1, **options)
    schedule = best.schedule.sort_values("DOSE")
    print(size, optimise, integrator, optimiser, schedule.DOSE.tolist(), schedule.SAMPLES.tolist(), end=" ")
    print(f"{best.given.criterion:.1f} -> {best.criterion:.1f} ({best.efficiency:.1%})", end=" ")
    print(f"CPU {time.process_time() - began:.1f} s", flush=True)


@main.command()
def tables():
    """The integrators and the optimisers, as in the paper's Tables 1 and 2."""
    for optimise in ("doses", "doses,samples"):
        for integrator in ("quadrature", "sparse"):
            search(4, optimise, integrator, "PSO")
    for optimiser in ("QPSO", "GA", "DE"):
        search(4, "doses,samples", "sparse", optimiser)
    for size in (2, 3):
        search(size, "doses,samples", "quadrature", "PSO")


@main.command()
@click.option("--studies", default=400, show_default=True)
@click.option("--subjects", default=500, show_default=True)
def refit(studies, subjects):
    """The criterion that the estimates show is det(their covariance)^(-1/p). Summed counts are sufficient."""
    for size in FORMULAS:
        estimates, predicted, began = [], [], time.process_time()
        for design in designs(size).values():
            expected, rows = mflc.design(spec(size), design=design, subjects=subjects), []
            for study in range(studies):
                etas = np.random.default_rng([size, study]).normal(0, VARIANCE**0.5, (subjects, size))
                counts = np.random.default_rng([size, study, 1]).poisson(means(etas, design))
                data = design.iloc[np.tile(range(3), subjects)].assign(ID=np.repeat(range(1, subjects + 1), 3))
                fit = mflc.fit(spec(size, "SAMPLES * "), data.assign(DV=counts.ravel()))
                rows.append([fit.parameters[name] for name in expected.information])
            estimates.append(np.array(rows))
            predicted.append(expected.criterion)

        def shown(rows):
            return np.linalg.det(np.cov(rows.T)) ** (-1 / rows.shape[1])

        draws = np.random.default_rng(0).integers(studies, size=(1000, studies))
        low, high = np.quantile([shown(estimates[1][k]) / shown(estimates[0][k]) for k in draws], [0.025, 0.975])
        print(f"{size} etas: predicted {predicted[1] / predicted[0]:.1%}, refitted", end=" ")
        print(f"{shown(estimates[1]) / shown(estimates[0]):.1%} ({low:.1%} to {high:.1%});", end=" ")
        ratios = ", ".join(f"{shown(rows) / own:.2f}" for rows, own in zip(estimates, predicted, strict=True))
        print("mean over true values", (estimates[1].mean(axis=0) / expected.table.value.to_numpy()).round(2), end="; ")
        print(f"shown over predicted criterion {ratios}; CPU {time.process_time() - began:.0f} s", flush=True)


if __name__ == "__main__":
    main()
