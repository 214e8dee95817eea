"""The end of a report: what to beware of, and what is needed to reproduce it."""

import shlex
from collections.abc import Iterator
from pathlib import PurePath

import numpy as np

from mflc.compiler.covariates import stem_of
from mflc.compiler.statistics import columns_used
from mflc.grammar.diagnostic import count
from mflc.grammar.statements import DISCRETE
from mflc.reporting.answer import MOST_CONDITION, MOST_RSE, MOST_RSE_OF_VARIANCE, MOST_SHRINKAGE, most_rse
from mflc.reporting.parts import Block, Facts, Text, number
from mflc.reporting.source import Source
from mflc.results.overview import RULES, overview
from mflc.results.wording import listed, sentence

_MOST_WARNINGS, _MOST_CHARACTERS, _MOST_CORRELATION, _OUTLIER = 100, 50_000, 0.95, 4


def warnings(s: Source) -> Iterator[Block]:
    found = s.result.warnings
    for d in found[:_MOST_WARNINGS]:
        place = f" ({PurePath(d.span.source).name}, line {d.span.line})" if d.span and d.span.line else ""
        yield Text(f"{d.message}{place}." + f" Hint: {d.hint}" * bool(d.hint), "warning", d.code)
    if len(found) > _MOST_WARNINGS:
        yield Text(f"result.json has {count(len(found) - _MOST_WARNINGS, 'more warning')}.", "note")
    if s.run and (failed := sum(fit.status in ("failed", "not converged") for fit in s.run.ranking[1:])):
        text = f"{count(failed, 'other model')} failed or did not converge. The table of candidates gives the causes."
        yield Text(text, "warning", "candidates")


def cautions(s: Source) -> Iterator[Block]:
    """The usual rules of thumb."""
    fit = s.fit
    if shrunk := [f"{name} ({x:.0%})" for name, x in fit.shrinkage.items() if x > MOST_SHRINKAGE]:
        text = f"Shrinkage is above {MOST_SHRINKAGE:.0%} for {listed(shrunk)}, so individual estimates and their plots"
        yield Text(f"{text} say less than they seem to.", "warning", "shrinkage")
    normal = s.residuals[~s.population.with_error(*DISCRETE)]
    far = normal[normal["CWRES"].abs() > _OUTLIER].sort_values("CWRES", key=np.abs, ascending=False)
    if len(far):
        worst = (
            f"ID {i} at {t:g} ({number(x, '.1f')})" for i, t, x in far[["ID", "TIME", "CWRES"]][:5].itertuples(False)
        )
        text = f"|CWRES| is above {_OUTLIER} for {count(len(far), 'observation')}{', most of all' * (len(far) > 5)}"
        yield Text(f"{text}: {listed(worst)}.", "warning", "outliers")
    if fit.evaluated:
        return
    if shortfall := fit.uncertainty.shortfall:
        yield Text(sentence(shortfall), "warning", "precision")
    table, coefficients = fit.parameter_table(), s.population.binding.statistics.coefficients
    rows = list(zip(*(table[name].tolist() for name in ("parameter", "rse", "lower", "upper")), strict=True))
    if loose := [f"{name} ({rse:.0%})" for name, rse, _, _ in rows if rse > most_rse(name)]:
        limits = f"{MOST_RSE:.0%} for a fixed effect or {MOST_RSE_OF_VARIANCE:.0%} for a random one"
        yield Text(f"The RSE is above {limits}: {listed(loose)}.", "warning", "precision")
    stems = tuple(f"{stem_of(e)}_" for e in fit.model.covariates if not fit.model.form("COVARIATE", e.form))
    effects = ((name, *ends) for name, _, *ends in rows if name in coefficients and f"{name}_".startswith(stems))
    if idle := [name for name, lower, upper in effects if lower < coefficients[name].neutral < upper]:
        yield Text(f"The 95% interval includes no effect at all for {listed(idle)}.", "warning", "covariates")
    if (condition := fit.uncertainty.condition_number()) > MOST_CONDITION:
        text = f"The condition number is {number(condition, '.3g')}, so the model may have too many parameters."
        yield Text(text, "warning", "condition")
    names, strong = fit.uncertainty.names, np.tril(np.abs(fit.uncertainty.correlation()), -1) > _MOST_CORRELATION
    if pairs := [f"{names[j]} with {names[i]}" for i, j in np.argwhere(strong)]:
        yield Text(f"Estimates correlate beyond {_MOST_CORRELATION}: {listed(pairs)}.", "warning", "correlation")


def data(s: Source) -> Iterator[Block]:
    model = s.fit.model
    facts = {title: "\n".join(lines) for title, lines in overview(s.study, model.data, model.route).parts() if lines}
    rule = RULES["previous" if model.data.sorted else "next"]
    changing = [name for name in s.study.reading.changing if name in columns_used(model)]
    bearing = f"In this model it bears on {listed(changing)}." if changing else "No column of this model depends on it."
    facts["Time-varying covariates"] = f"{sentence(rule)} {bearing}"
    if model.data.blq:
        facts["Below the limit"] = f"Method {model.data.blq}" + f", limit {model.data.lloq}" * bool(model.data.lloq)
    yield Text("The data, as read", "heading")
    yield Facts(facts)


def reproduction(s: Source) -> Iterator[Block]:
    manifest, draws = s.manifest, s.draws
    facts = {"Simulations": f"{draws['replicates']:,} replicates, seed {draws['seed']}"}
    yield Text("Inputs and versions", "heading")
    if not manifest:
        yield Text("This result was not stored, so its inputs and versions are not known.", "note")
        yield Facts(facts)
    else:
        inputs, source = manifest["inputs"], manifest["data"]
        options = [
            f"--{name}" + f" {shlex.quote(str(x))}" * (x is not True) for name, x in inputs["options"].items() if x
        ]
        options += ["--start again-start.mfl"] * bool(inputs["start"])
        line = (
            f"mflc {inputs['command']} again.mfl --data {shlex.quote(source['path'])} {' '.join(options)} --out again"
        )
        yield Text("In the run folder, save the spec below as again.mfl, and run:")
        yield Text(line, "code")
        facts = {"SHA-256 of the dataset": source["sha256"] or "not of a file"} | facts
        facts |= {"Versions": ", ".join(f"{name} {x}" for name, x in manifest["versions"].items())}
        yield Facts(facts | {"Digest of mflc's code": manifest["id"]["code"]})
        yield Text(
            inputs["spec"][:_MOST_CHARACTERS] or "# No statements", "code", "The spec, with included files in place"
        )
        if len(inputs["spec"]) > _MOST_CHARACTERS:
            yield Text("The spec is cut short here. run.json has all of it.", "note")
        if inputs["start"]:
            yield Text(inputs["start"], "code", "The start model, again-start.mfl")
    yield Text(s.fit.mfl, "code", "The model with its estimates, as in final.mfl")
