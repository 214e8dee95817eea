"""Draws subjects and their samples from a population. Each replicate of the design is one call of the driver."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mflc.compiler.model import Model
from mflc.compiler.outputs import response_outputs
from mflc.compiler.statistics import OCCASION, TIME_AFTER_DOSE, columns_used
from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import Diagnostic, MflError
from mflc.grammar.statements import DISCRETE
from mflc.runtime.arrays import Floats
from mflc.runtime.data.columns import EVENT_COLUMNS
from mflc.runtime.data.study import Study
from mflc.runtime.evaluation.population import Population
from mflc.runtime.fitting.binding import Binding, bind
from mflc.runtime.fitting.initial import starting_values, stated_values
from mflc.runtime.fitting.problem import Problem
from mflc.runtime.work import sharing

MAX_VALUES = 100_000_000
_BATCH = 100_000  # values at a time, which keeps the temporaries in the cache
_CAUSE = "an eta makes a parameter negative, or saturable elimination cannot reach a steady state"


@dataclass(frozen=True, eq=False)
class Draws:
    """By replicate."""

    etas: Floats
    dv: Floats
    ipred: Floats  # empty unless it was asked for
    warnings: tuple[Diagnostic, ...]


def with_every_sample(binding: Binding) -> Binding:
    """With the samples that the BLQ method left out, unless one has an output or a category that the others lack."""
    with suppress(MflError):
        whole = binding.study.whole and bind(binding.model, binding.study.whole, scoring=False)
        if whole and whole.statistics.thetas.keys() <= binding.statistics.thetas.keys():
            return whole
    return binding


def population(model: Model, study: Study | None, design: Study | None) -> Population:
    """On the new design if there is one. Covariates keep the study's references, and no value is guessed."""
    if study is not None:
        binding = with_every_sample(bind(model, study, scoring=False))
        model = binding.model
    if design is not None:
        binding = bind(model, design, scoring=False)
        if learnt := sorted(dict(binding.model.references).keys() - dict(model.references).keys()):
            message = f"the spec has no reference value for {', '.join(learnt)}, and no study to take one from"
            refuse("value-missing", message, None, f"add REFERENCE({learnt[0]}, value)")
    problem = Problem(binding)
    names = {*binding.statistics.thetas, *problem.coordinates.elements.values()} - stated_values(problem).keys()
    if missing := sorted(name for name in names if not name.startswith("ALLO_")):
        refuse("value-missing", f"there is no value for {', '.join(missing)}", None, f"add INIT({missing[0]}, value)")
    return Population(binding, starting_values(problem))


def extrapolations(p: Population, study: Study) -> Iterator[Diagnostic]:
    """For each covariate that goes beyond the study's values."""
    for name in sorted({*columns_used(p.model)} - {*EVENT_COLUMNS, OCCASION, TIME_AFTER_DOSE, *study.levels}):
        own, known = p.study.columns[name], study.columns[name]
        low, high = np.nanmin(known), np.nanmax(known)
        if len(beyond := own[(own < low) | (own > high)]):
            message = f"{name} = {beyond[0]:g} lies outside the study's {low:g} to {high:g}, so this extrapolates"
            yield Diagnostic("extrapolation", message, severity="warning")


def samples(p: Population, draws: Draws) -> pd.DataFrame:
    count, size = draws.dv.shape
    same = {name: np.tile(column, count) for name, column in (p.places() | {"PRED": p.predict()}).items()}
    drawn = {"IPRED": draws.ipred.ravel(), "DV": draws.dv.ravel()}
    return pd.DataFrame({"REP": np.repeat(np.arange(1, count + 1), size)} | same | drawn)


def subjects(p: Population, draws: Draws) -> pd.DataFrame:
    count, rows = len(draws.etas), p.occasion_firsts
    same = {"ID": p.ids[p.subject[rows]]} | {n: p.labels(n)[rows] for n in columns_used(p.model) if n != "ID"}
    table = {"REP": np.repeat(np.arange(1, count + 1), len(rows))} | {n: np.tile(c, count) for n, c in same.items()}
    return pd.DataFrame(table | {name: values.ravel() for name, values in p.parameters(draws.etas).items()})


def draw(
    p: Population, count: int, seed: int, accuracy: float, *, with_ipred: bool = False, most_lost: float = 0.01
) -> Draws:
    """A subject whose model has no solution is drawn again, unless that befalls a larger share than `most_lost`."""
    if count < 1 or seed < 0:
        refuse("simulation", "the number of replicates must be at least 1, and the seed at least 0", None)
    if count * len(p.samples) > MAX_VALUES:
        refuse("simulation", f"{count:,} replicates of {len(p.samples):,} samples exceed {MAX_VALUES:,} values", None)
    # With a stream for each purpose, a seed gives the same subjects whatever the sampling times.
    subjects, errors, spares = np.random.default_rng(seed).spawn(3)
    etas = subjects.standard_normal((count, *p.shifts.shape)) @ p.factor.T
    dv, ipred = np.empty((count, len(p.samples))), np.empty((count * with_ipred, len(p.samples)))

    def predict(problem: Problem, k: int) -> None:
        dv[k] = problem.predict(p.x, p.shifts + etas[k], accuracy)

    with sharing.helped():
        sharing.repeat(p.problem, predict, count)
    step, lost, total = max(1, _BATCH // len(p.samples)), 0, count * len(p.subjects)
    for part in (slice(k, k + step) for k in range(0, count, step)):
        batch, predicted = etas[part], dv[part]
        for attempt in range(31):
            failed = np.logical_or.reduceat(~np.isfinite(predicted), p.firsts, axis=1)
            if not failed.any():
                break
            lost += 0 if attempt else int(failed.sum())
            if lost > most_lost * total or attempt == 30:
                message = f"the model has no solution for over {most_lost:.0%} of the simulated subjects"
                refuse("no-solution", message, None, _CAUSE)
            batch[failed] = spares.standard_normal((int(failed.sum()), len(p.factor))) @ p.factor.T
            for k in np.flatnonzero(failed.any(axis=1)).tolist():
                predict(p.problem, part.start + k)
        if with_ipred:
            ipred[part] = predicted
        dv[part] = _observe(p, batch, predicted, errors)
    message = f"the model has no solution for {lost:,} of {total:,} simulated subjects, who were drawn again"
    return Draws(etas, dv, ipred, (Diagnostic("drawn-again", message, None, _CAUSE, "warning"),) * (lost > 0))


def _observe(p: Population, etas: Floats, predicted: Floats, generator: np.random.Generator) -> Floats:
    """The error as it is written: at the subject's own prediction under FOCE too, and without the fit's floors."""
    variance, discrete = p.variance(etas, predicted), p.with_error(*DISCRETE)
    variance = np.where(discrete | (p.logarithmic & (predicted <= 0)), 0.0, variance)
    if not (np.isfinite(variance).all() and variance.min() >= 0):
        refuse("no-solution", "the residual variance of a simulated sample is negative or has no value", None)
    deviation, z = np.sqrt(variance), generator.standard_normal(predicted.shape)
    if p.correlation.any():
        heard, position = ~p.blank(predicted, variance), np.arange(len(p.samples)) - p.firsts[p.subject]
        z *= np.sqrt(1 - p.correlation**2) * heard
        order = np.argsort(position, kind="stable")
        for rows in np.split(order, np.cumsum(np.bincount(position))[:-1])[1:]:
            z[:, rows] += p.correlation[rows] * z[:, p.previous[rows]] * heard[:, rows]
    if p.model.data.blq == "M4":  # the error is truncated where a concentration would be negative
        from scipy.special import ndtr, ndtri

        responses = response_outputs(p.model.structure.extension, p.model.definitions)
        low = (predicted + deviation * z < 0) & (deviation > 0) & ~p.logarithmic & ~np.isin(p.output, responses)
        z[low] = -ndtri(ndtr(predicted[low] / deviation[low]) * (1 - generator.random(int(low.sum()))))
    errors = deviation * z
    observed = predicted + errors
    if (own := p.logarithmic).any():
        observed[:, own] = np.maximum(predicted[:, own], 0) * np.exp(np.minimum(errors[:, own], 300))
    if (own := p.with_error("POISSON")).any():
        observed[:, own] = generator.poisson(np.clip(predicted[:, own], 0, 1e15))
    if (own := p.with_error("BINARY")).any():
        observed[:, own] = generator.random(predicted[:, own].shape) < predicted[:, own]
    return observed
