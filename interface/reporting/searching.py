"""The search in a report: its tree, its decisions and its candidates."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from math import inf, isfinite

import numpy as np
import pandas as pd

from mflc.compiler.candidates import Plan, describe
from mflc.compiler.model import Structure
from mflc.compiler.summary import change
from mflc.reporting import charts
from mflc.reporting.parts import Block, Plot, Table, Text, number
from mflc.reporting.source import Source
from mflc.results.fits import Fit, Run
from mflc.results.picture import search_tree

_MOST_IN_LAYER, _MOST_CANDIDATES = 14, 2000
_FILLS = ((2, "#cfe9d6"), (10, "#e9f4ec"), (inf, "#ffffff"))  # by BIC above the chosen structure's
_CHOSEN, _UNFIT = "#8fd0a3", "#e6e8eb"


def trees(s: Source) -> Iterator[Block]:
    """The drug's structures, and then the responses, metabolites or binding models on the winner of those."""
    run = s.run
    if not (run and (space := run.space) and (fits := _first_structures(run))):
        return
    winners = (fits.get(d.fit.model.structure) for d in run.decisions if d.step == "STRUCTURE")
    plan = space.drug_plan
    for name, title in (("search-tree", "The search tree"), ("extension-tree", "The search among extensions")):
        own = {x: fits[x] for x in (plan.base, *(c.structure for c in plan)) if x in fits}
        structure = plan.base
        if plan.layers and own:
            chosen = next(winners, None)
            best = chosen or min(own.values(), key=lambda fit: fit.bic)
            later = run.complete and best.model != run.final.model
            yield _tree(name, title, plan, own, best, "chosen" if chosen else "leading", later)
            structure = best.model.structure
        plan = space.extension_plan(structure)


def _tree(name: str, title: str, plan: Plan, fits: dict[Structure, Fit], best: Fit, role: str, later: bool) -> Plot:
    marks = {}
    for structure in (plan.base, *(c.structure for c in plan)):
        fit = fits.get(structure)
        if fit is None or not isfinite(fit.bic):
            marks[structure] = f"{describe(structure)}\n{'failed' if fit else 'not fitted'}", _UNFIT
        else:
            gap, state = fit.bic - best.bic, f", {fit.status}" * (fit.status != "converged")
            figure = f"BIC {number(fit.bic, '.1f')}, {role}" if fit is best else number(gap, "+.1f")
            fill = _CHOSEN if fit is best else next(colour for most, colour in _FILLS if gap < most)
            marks[structure] = f"{describe(structure)}\n{figure}{state}", fill
    shown = _pruned(plan, fits, best.model.structure)
    caption = (
        f"Each structure adds a feature to its parents on the left, and shows its BIC above that of the {role} one. "
        "Those within 2 and within 10 are shaded."
    )
    if shown.n_distinct < plan.n_distinct:
        caption += f" Shown are {shown.n_distinct:,} of {plan.n_distinct:,}: the best of each layer."
    caption += " The search went on from here, as the decisions below tell." * later
    return Plot(name, title, caption, drawing=search_tree(shown, "", marks))


def _first_structures(run: Run) -> dict[Structure, Fit]:
    """The first structural step's fits. They share their error and covariates, so their BICs can be compared."""

    def kind(fit: Fit) -> object:
        return fit.model.errors, fit.model.covariates, fit.model.allometry, bool(fit.model.iov.etas)

    steps = [fit for fit in run.candidates if fit.step == "STRUCTURE"]
    before = [run.start, *(d.fit for d in takewhile(lambda d: d.step != "STRUCTURE", run.decisions))]
    fits: dict[Structure, Fit] = {}
    for fit in (*before[::-1], *steps) if steps else ():
        if kind(fit) == kind(steps[0]):
            fits.setdefault(fit.model.structure, fit)
    return fits


def _pruned(plan: Plan, fits: dict[Structure, Fit], best: Structure) -> Plan:
    """The best of each layer, and a line of parents from each of them to the base."""

    def standing(structure: Structure) -> tuple[bool, float]:
        return structure != best, fits[structure].bic if structure in fits else inf

    kept, layers = {plan.base}, list(plan.layers)
    for k, layer in reversed(list(enumerate(layers))):
        ranked = sorted(layer, key=lambda c: (c.structure != best and c.structure not in kept, standing(c.structure)))
        layers[k] = tuple(ranked[: max(_MOST_IN_LAYER, 1 + sum(c.structure in kept for c in layer))])
        kept.update(*((c.structure, min(c.parents, key=standing)) for c in layers[k]))
    joined = (tuple(replace(c, parents=tuple(p for p in c.parents if p in kept)) for c in layer) for layer in layers)
    return replace(plan, layers=tuple(joined))


def decisions(s: Source) -> Iterator[Block]:
    if not (s.run and s.run.decisions):
        return
    log = s.run.log
    log.insert(0, "number", np.arange(1, len(log) + 1))
    if len(log) > 3:
        paths, gap = log["path"].replace("", "main line").to_numpy(object), log["bic"].to_numpy(float) - s.fit.bic
        order = list(dict.fromkeys(paths))
        colour = {"color": {"field": "path", "type": "nominal", "scale": {"domain": order}}} if len(order) > 1 else {}
        tips = (log["step"] + ": " + log["action"]).to_numpy(object)
        points = {"type": "circle", "size": 70, "opacity": 1, "color": charts.BLUE}
        layers = [charts.levels(0), charts.layer(points, colour, x=log["number"], y=gap, path=paths, tip=tips)]
        x, y = charts.axis("Decision", ticks=min(len(log), 20)), charts.axis("BIC above the final model's")
        x["axis"] |= {"tickMinStep": 1}
        y["scale"] |= {"type": "symlog", "constant": 5, "padding": 10}
        y["axis"] = {"values": [-100, -30, -10, -3, 0, 3, 10, 30, *(k * 10**n for n in range(2, 7) for k in (1, 3))]}
        caption = "The model that stood after each decision of the table below. The scale is linear only near zero."
        spec = charts.figure([charts.panel(layers, x, y)], 1, 0.25)
        yield Plot("decisions", "The course of the search", caption, spec)
    columns = {"number": ("#", ".0f"), "step": ("Step", ""), **({"path": ("Path", "")} if log["path"].any() else {})}
    columns |= {"action": ("Decision", ""), "reason": ("Why", ""), "bic": ("BIC", ".2f")}
    caption = "BIC is that of the model which stood after the decision."
    if log["path"].str.contains("SIR|SRI|RSI").any():
        caption += " A path is an order of steps that ran beside the others: S structure, I IIV and R residual error."
    yield Text("Each decision, and why", "heading")
    yield Table("decisions", log, columns, caption)


def front(s: Source) -> Iterator[Block]:
    if not (s.run and any(d.step == "JOINT" for d in s.run.decisions) and (fits := s.run.front)):
        return
    rows = [(fit.n_estimated, fit.ofv, fit.bic, fit.description) for fit in fits]
    columns = {"n_estimated": ("Params", ".0f"), "ofv": ("OFV", ".2f"), "bic": ("BIC", ".2f"), "model": ("Model", "")}
    chosen = [k for k, fit in enumerate(fits) if fit is s.fit]
    caption = "Each fits better than every other model that was fitted with no more parameters."
    caption += " The first of the ranking is shaded." * bool(chosen)
    yield Text("The best fit for each size", "heading")
    yield Table("front", pd.DataFrame(rows, columns=list(columns)), columns, caption, marked=chosen)


def candidates(s: Source) -> Iterator[Block]:
    if not (run := s.run):
        return
    table = run.table
    table["outcome"] = [f"{fit.status}: {fit.failure}" if fit.failure else fit.status for fit in run.ranking]
    table["outcome"] += [", the start model" * (fit is run.start) for fit in run.ranking]
    plain = table["structure"].is_unique
    if not plain:
        others = (change(run.final.model, fit.model) for fit in run.ranking[1:])
        table["difference"] = ["the chosen model" if run.complete else "the leading model", *others]
    columns = {
        "rank": ("#", ".0f"),
        "model" if plain else "difference": ("Model" if plain else "Where it differs from the first", ""),
    }
    columns |= {"ofv": ("OFV", ".2f"), "bic": ("BIC", ".2f"), "dbic": ("ΔBIC", ".2f")}
    columns |= {"weight": ("Weight", ".1%")}
    columns |= {"n_estimated": ("Params", ".0f"), **({} if plain else {"step": ("Step", "")})}
    caption = "Every model that was fitted. A heading sorts by its column."
    if len(table) > _MOST_CANDIDATES:
        caption = f"The best {_MOST_CANDIDATES:,} of {len(table):,} models; candidates.csv has all. Headings sort."
    if any(fit.screened for fit in run.ranking):
        caption += " A screened model had one quick descent, which ruled it out, so its OFV is an upper bound."
    columns["outcome"] = "Status", ""
    yield Table("candidates", table, columns, caption, _MOST_CANDIDATES, sortable=True, marked={0})
