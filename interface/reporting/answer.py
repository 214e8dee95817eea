"""The opening of a report: the answer, the model's diagram and its parameters."""

from collections.abc import Iterator
from math import isfinite, nan

import numpy as np

from mflc.compiler.kernels.native import cached_text
from mflc.compiler.model import Model
from mflc.compiler.outputs import of_output
from mflc.compiler.statistics import PREDICTION, is_variance
from mflc.compiler.summary import change
from mflc.compiler.system import system_of
from mflc.grammar.diagnostic import count
from mflc.grammar.formula import Name
from mflc.reporting import charts, words
from mflc.reporting.parts import Block, Facts, Plot, Table, Text, number
from mflc.reporting.source import Source
from mflc.results.certainty import NEAR_TIE, share
from mflc.results.fits import Run
from mflc.results.wording import listed, readings, sentence
from mflc.runtime.storage import code_digest

MOST_RSE, MOST_RSE_OF_VARIANCE, MOST_SHRINKAGE, MOST_CONDITION = 0.3, 0.5, 0.3, 1000
_MOST_CORRELATED = 40
_METHODS = {"sandwich": "the sandwich estimator", "hessian": "the inverse Hessian, as the subjects are so few"}


def answer(s: Source) -> Iterator[Block]:
    fit, run, model = s.fit, s.run, words.structure(s.fit.model)
    if run and not run.complete:
        yield Text("This run has not finished. All below is of the best model so far, which may not win.", "warning")
    if fit.status == "failed":
        yield Text(f"There is no answer: {model} could not be fitted, as {fit.failure}.", "lead")
        return
    if run and len(run.ranking) > 1:
        verb = "the search chose" if run.complete else "the best so far is"
        yield Text(f"Of {count(len(run.ranking), 'model')} fitted, {verb} {model}.", "lead")
    else:
        yield Text(f"This is {model}, {'at given values and not fitted' if fit.evaluated else 'as fitted'}.", "lead")
    yield Text(words.statistics(fit.model))
    if run and (margin := " ".join(_margins(run))):
        yield Text(margin)
    if fit.status in ("not converged", "screened"):
        cause = "it was only screened" if fit.screened else fit.failure or "it did not converge"
        yield Text(f"These estimates may not be at the optimum: {cause}.", "warning")
    figures = {"Subjects": f"{fit.n_subjects:,}", "Observations": f"{fit.n_observations:,}"}
    figures |= {"Estimated parameters": str(fit.n_estimated), "OFV": number(fit.ofv, ".2f")}
    yield Facts(figures | {"BIC": number(fit.bic, ".2f"), "Status": fit.status}, "figures")


def _margins(run: Run) -> Iterator[str]:
    final, others = run.final, [fit for fit in run.ranking[1:] if isfinite(fit.bic)]
    if final is run.start and others:
        yield "That is the start model."
    elif isfinite(gain := run.start.bic - final.bic) and others:
        yield f"Its BIC is {abs(gain):.1f} {'below' if gain >= 0 else 'above'} that of the start model."
    if others:
        rival = min(others, key=lambda fit: fit.bic)
        gap, what = rival.bic - final.bic, change(final.model, rival.model)
        if gap < 0:
            yield f"One with {what} is {-gap:.1f} lower still, but the search's rules did not take it."
        else:
            verdict = "a near tie" if gap < NEAR_TIE else "a modest lead" if gap < 6 else "a clear lead"
            yield f"The next best ({what}) is {gap:.1f} higher: {verdict}."
        if (weight := run.certainty.weight) is not None:
            yield f"The {'chosen' if run.complete else 'leading'} model has {share(weight)} of the BIC weight."


def diagram(s: Source) -> Iterator[Block]:
    model = s.fit.model
    svg = cached_text(f"diagram {code_digest()} {system_of(model)!r}", lambda: _drawn(model))
    caption = "Arrows carry rate constants, unless they say “rate”. What is shaded is observed."
    yield Plot("diagram", "The model", caption * bool(system_of(model).compartments), drawing=svg)


def _drawn(model: Model) -> str:
    from mflc.compiler.export.diagram import diagram
    from mflc.compiler.export.outline import outline_of

    return diagram(outline_of(model))


def parameters(s: Source) -> Iterator[Block]:
    fit = s.fit
    table = fit.parameter_table()
    names, shortfall = table["parameter"].tolist(), fit.uncertainty.shortfall
    table.insert(1, "meaning", list(words.meanings(fit.model, names).values()))
    table["reading"] = [text.replace(" -", " −") for text in readings(fit).values()]
    if fit.evaluated:
        table[["se", "rse", "lower", "upper"]] = np.nan
        shortfall = "there are no standard errors: the values were given, not fitted"
    columns = {"parameter": ("Parameter", ""), "meaning": ("Meaning", ""), "estimate": ("Estimate", ".4g")}
    if any_errors := table["se"].notna().any():
        columns |= {"se": ("SE", ".3g"), "rse": ("RSE", ".1%"), "lower": ("95% CI from", ".3g"), "upper": ("to", ".3g")}
    columns |= {"shrinkage": ("Shrinkage", ".0%"), "reading": ("", "")}
    flagged = {(k, "rse") for k, name in enumerate(names) if table["rse"][k] > most_rse(name)}
    flagged |= {(k, "shrinkage") for k in np.flatnonzero(table["shrinkage"] > MOST_SHRINKAGE).tolist()}
    caption = (
        f"Standard errors are by {_METHODS[table.attrs['method']]}. An interval is symmetric on the log or logit scale "
        "where its parameter is bounded. "
    ) * bool(any_errors)
    caption += sentence(shortfall or f"the condition number is {number(fit.uncertainty.condition_number(), '.3g')}")
    if words.is_apparent(fit.model):
        caption += " All doses are oral, so clearances and volumes are apparent ones, such as CL/F."
    shares = {dvid: fit.shrinkage.get(of_output("EPSILON", dvid), nan) for dvid in fit.model.errors}
    whose = {dvid: f" in output {dvid}" * (len(shares) > 1) for dvid in shares}
    if shrunk := [number(x, ".0%") + whose[dvid] for dvid, x in shares.items() if isfinite(x)]:
        caption += f" Epsilon shrinkage is {listed(shrunk)}."
    caption += " Marked values are taken up under Warnings." * bool(flagged)
    yield Text("Parameters", "heading")
    yield Table("parameters", table, columns, caption, flagged=flagged)


def most_rse(name: str) -> float:
    return MOST_RSE_OF_VARIANCE if is_variance(name) else MOST_RSE


def formulas(s: Source) -> Iterator[Block]:
    statistics = s.population.binding.statistics
    lines, errors = dict(statistics.parameters), s.fit.model.errors
    for dvid, variance in statistics.variances.items():
        observed = f"log(DV) - log({PREDICTION})" if errors[dvid].form == "LTBS" else f"DV - {PREDICTION}"
        lines[f"Var[{observed}]" + f" of output {dvid}" * (len(errors) > 1)] = variance
    # A part that depends on the data alone has become a column, named by its own formula.
    columns = {name: Name(f"({name})") for f in lines.values() for name in f.names() if not name.isidentifier()}
    text = "\n".join(f"{name} = {f.substitute(columns)}" for name, f in lines.items())
    yield Text(text, "code", "Individual parameters and error")


def correlations(s: Source) -> Iterator[Block]:
    if s.fit.evaluated or s.fit.uncertainty.failure or len(s.fit.uncertainty.names) < 2:
        return
    table = s.fit.correlations()
    yield Table("correlations", table.reset_index(names="parameter"))
    if len(names := np.array(table.columns)) > _MOST_CORRELATED:
        yield Text(f"The correlations of {len(names)} estimates are too many to draw. The report's files have them.")
        return
    i, j = np.tril_indices(len(names), -1)
    r, side = table.to_numpy()[i, j], min(40, 760 // len(names))
    scale = {"domain": [-1, 0, 1], "range": [charts.RED, "#ffffff", charts.BLUE], "interpolate": "rgb"}
    fill = {"color": {"field": "r", "type": "quantitative", "scale": scale, "legend": None}}
    layers = [charts.layer({"type": "rect", "stroke": "white"}, fill, x=names[j], y=names[i], r=r)]
    for rows, colour in ((np.abs(r) < 0.7, charts.INK), (np.abs(r) >= 0.7, "white")):
        mark, texts = {"type": "text", "fontSize": min(11, side / 2.8), "color": colour}, {"text": {"field": "r"}}
        shown = np.array([number(x, ".2f") for x in r[rows]], object)
        layers.append(charts.layer(mark, texts, x=names[j][rows], y=names[i][rows], r=shown))
    panel = charts.panel(layers, charts.labels(None, names[:-1].tolist(), -45), charts.labels(None, names[1:].tolist()))
    size = {"width": {"step": side}, "height": {"step": min(side, 22)}, "view": {"stroke": None}}
    caption = "A value near 1 or −1 means that the data can hardly tell two parameters apart."
    yield Plot("correlations", "Correlations of the estimates", caption, charts.whole(panel | size))
