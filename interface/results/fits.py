"""A fit, and a run of many."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf, isfinite
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import pandas as pd

from mflc.compiler.candidates import describe
from mflc.compiler.model import Model
from mflc.compiler.space import Space
from mflc.compiler.summary import summary
from mflc.compiler.writer import write
from mflc.grammar.diagnostic import Diagnostic
from mflc.inputs.arguments import checking
from mflc.inputs.asked import Inputs
from mflc.results.certainty import Certainty
from mflc.results.evidence import Evidence
from mflc.results.finalists import Finalists, finalists_of
from mflc.results.tables import FORMAT, diagnostics_json, finite, frame, page
from mflc.runtime.data.study import Study
from mflc.runtime.fitting.result import Estimate

if TYPE_CHECKING:
    from mflc.results.identification import Identification
    from mflc.results.resampling import Bootstrap, Influence, Resampled, Stability

SHOWN = 25  # rows of a ranking
_SAME_FIT = 0.01  # in OFV


class Kept:
    """What `bootstrap`, `influence`, `stability` and `identify` have stored in the folder of a fit or a run."""

    @property
    def resampled(self) -> tuple[Resampled, ...]:
        """All of it, the latest last."""
        from mflc.folders.analyses import stored  # which imports this module

        assert isinstance(self, Fit | Run)
        return stored(self)

    def _latest(self, kind: str) -> Any:
        return next((result for result in self.resampled[::-1] if result.kind == kind), None)

    @property
    def bootstrap(self) -> Bootstrap | None:
        return cast("Bootstrap | None", self._latest("bootstrap"))

    @property
    def identification(self) -> Identification | None:
        return cast("Identification | None", self._latest("identify"))

    @property
    def influence(self) -> Influence | None:
        return cast("Influence | None", self._latest("influence"))

    @property
    def stability(self) -> Stability | None:
        return cast("Stability | None", self._latest("stability"))


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Evidence, Kept):
    estimate: Estimate
    bic: float  # mixed
    warnings: tuple[Diagnostic, ...] = ()
    evaluated: bool = False  # at the INIT values, not fitted
    step: str | None = None  # in a search
    layer: int | None = None
    screened: bool = False  # by one quick descent, which sufficed to rule it out
    study: Study | None = None  # None only with an outside estimator
    folder: Path | None = None  # where `fit` stored it
    workers: int | None = None  # the threads that its evidence may use

    @property
    def final(self) -> Fit:
        """Itself, so that a fit can stand wherever a run does."""
        return self

    @property
    def model(self) -> Model:
        return self.estimate.model

    @property
    def ofv(self) -> float:
        return float(self.estimate.ofv)

    @property
    def ofv_error(self) -> float | None:
        """The Monte Carlo standard error of SAEM's OFV."""
        return self.estimate.ofv_error

    @property
    def converged(self) -> bool:
        return bool(self.estimate.converged)

    @property
    def failure(self) -> str | None:
        return self.estimate.failure

    @property
    def n_subjects(self) -> int:
        return int(self.estimate.n_subjects)

    @property
    def n_observations(self) -> int:
        return int(self.estimate.n_observations)

    @property
    def n_estimated(self) -> int:
        return len(self.estimate.parameters.keys() - self.estimate.fixed)

    @property
    def parameters(self) -> dict[str, float]:
        return {name: float(value) for name, value in self.estimate.parameters.items()}

    @property
    def etas(self) -> pd.DataFrame:
        """Each subject's conditional modes, indexed by ID."""
        return pd.DataFrame(dict(self.estimate.etas), pd.Index(self.study.ids if self.study else (), name="ID"))

    @property
    def structure(self) -> str:
        return str(self.model.structure)

    @property
    def mfl(self) -> str:
        """This one model as a spec, with its estimates."""
        return write(self.model)

    @property
    def status(self) -> str:
        if not isfinite(self.ofv):
            return "failed"
        if self.screened:
            return "screened"
        return "evaluated" if self.evaluated else "converged" if self.converged else "not converged"

    @property
    def description(self) -> str:
        """The structure, random effects, error and covariates in a line."""
        return summary(self.model)

    @property
    def summary(self) -> str:
        error = "" if self.ofv_error is None else f" ± {self.ofv_error:.3f}"
        return f"{describe(self.model.structure)}: OFV {self.ofv:.3f}{error}, BIC {self.bic:.3f}, {self.status}"

    @property
    def table(self) -> pd.DataFrame:
        if self.has_evidence:
            return self.parameter_table()
        fixed = self.estimate.fixed
        return frame(
            [{"parameter": name, "estimate": x, "fixed": name in fixed} for name, x in self.parameters.items()]
        )

    def to_dict(self) -> dict[str, Any]:
        return self.outline() | self.evidence_json(with_errors=not self.evaluated)

    def outline(self) -> dict[str, Any]:
        """Without standard errors and shrinkage, which take time."""
        return ({"step": self.step, "layer": self.layer} if self.step else {}) | {
            "structure": self.structure,
            "description": self.description,
            "ofv": finite(self.ofv),
            **({} if self.ofv_error is None else {"ofv_error": finite(self.ofv_error)}),
            "bic": finite(self.bic),
            "converged": self.converged,
            "status": self.status,
            "failure": self.failure,
            "n_subjects": self.n_subjects,
            "n_observations": self.n_observations,
            "n_estimated": self.n_estimated,
            "parameters": {name: finite(value) for name, value in self.parameters.items()},
            "fixed": sorted(self.estimate.fixed),
            "mfl": self.mfl,
            "warnings": diagnostics_json(self.warnings),
        }

    def __repr__(self) -> str:
        return f"<Fit {self.summary}>"

    def _repr_html_(self) -> str:
        return page(self.summary + (f" ({self.failure})" if self.failure else ""), self.table, self.warnings)


@dataclass(frozen=True, eq=False)
class Decision:
    step: str
    path: str  # one of the default strategy's side paths, such as SRI; empty on the main line
    action: str
    reason: str
    fit: Fit  # the model that stands after it

    def to_dict(self) -> dict[str, Any]:
        words = {"step": self.step, "path": self.path, "action": self.action, "reason": self.reason}
        return words | {"description": self.fit.description, "ofv": finite(self.fit.ofv), "bic": finite(self.fit.bic)}


@dataclass(frozen=True, eq=False, repr=False)
class Run(Kept):
    start: Fit
    candidates: tuple[Fit, ...]  # without the start model; a replicate is the same object again
    ranking: tuple[Fit, ...]  # each distinct model, the start model too: the winner, then by BIC
    warnings: tuple[Diagnostic, ...] = ()
    decisions: tuple[Decision, ...] = ()
    spec: str | None = None  # the one that mflc wrote, if it was given none
    inputs: Inputs | None = None  # None only with an outside estimator
    folder: Path | None = None
    complete: bool = True  # False for a stored run that was cut short

    @property
    def study(self) -> Study | None:
        return self.start.study

    @property
    def space(self) -> Space | None:
        """The space that was searched."""
        return self.inputs.space(self.study) if self.inputs and self.study else None

    @property
    def final(self) -> Fit:
        return self.ranking[0]

    @cached_property
    def certainty(self) -> Certainty:
        """BIC weights, and near ties."""
        return Certainty(self.ranking)

    @cached_property
    def front(self) -> tuple[Fit, ...]:
        """The converged models that fit better than every other with no more parameters; the smallest first."""

        def ofv(fit: Fit) -> float:
            return fit.ofv + fit.estimate.jacobian  # of the untransformed DV, so that LTBS compares

        front: list[Fit] = []
        for fit in sorted((f for f in self.ranking if f.converged), key=lambda f: (f.n_estimated, ofv(f))):
            if ofv(fit) < (ofv(front[-1]) - _SAME_FIT if front else inf):
                front.append(fit)
        return tuple(front)

    @checking
    def finalists(self, count: int = 5, method: str = "saem", *, workers: int | None = None) -> Finalists:
        """The best models by marginal likelihood: refitted by "saem", or as they are by the other methods."""
        return finalists_of(self, count, method, workers)

    def rows(self, fits: Sequence[Fit]) -> list[dict[str, Any]]:
        weights = dict(self.certainty.weights)  # a replicate has none, so that the column adds up to 1
        ranks = {fit: rank for rank, fit in enumerate(self.ranking, 1) if isfinite(fit.ofv)}
        return [
            {
                "rank": ranks.get(fit),
                "model": describe(fit.model.structure),
                "ofv": finite(fit.ofv),
                "bic": finite(fit.bic),
                "dbic": finite(fit.bic - self.final.bic),
                "weight": weights.pop(fit, None),
                "near_tie": fit in self.certainty.near_ties,
                "on_front": fit in self.front,
                "n_estimated": fit.n_estimated if fit in ranks else None,
                "status": fit.status,
                "failure": fit.failure,
                "step": fit.step,
                "layer": fit.layer,
                "structure": fit.structure,
                "description": fit.description,
            }
            for fit in fits
        ]

    @property
    def table(self) -> pd.DataFrame:
        """The ranking."""
        return frame(self.rows(self.ranking)).astype({"rank": "Int64", "n_estimated": "Int64"})

    @property
    def log(self) -> pd.DataFrame:
        """The decisions."""
        return frame([decision.to_dict() for decision in self.decisions])

    def to_dict(self) -> dict[str, Any]:
        weights = dict(self.certainty.weights)
        start, *others = (fit.outline() | {"weight": weights.pop(fit, None)} for fit in (self.start, *self.candidates))
        return {
            "format": FORMAT,
            "start": start,
            "final": self.final.to_dict(),
            "certainty": self.certainty.to_dict(),
            "decisions": [decision.to_dict() for decision in self.decisions],
            "front": [fit.outline() for fit in self.front],
            "spec": self.spec,
            "candidates": others,
            "warnings": diagnostics_json(self.warnings),
        }

    def __repr__(self) -> str:
        state = "won by" if self.complete else "unfinished, and led by"
        return f"<Run of {len(self.candidates)} candidates, {state} {self.final.summary}>"

    def _repr_html_(self) -> str:
        ranking = self.table.drop(columns=["model", "structure"]).head(SHOWN)
        return (
            page("Decisions", self.log.drop(columns="description", errors="ignore"), ())
            + page("Ranking by mixed BIC", ranking, self.warnings)
            + page(self.final.summary, self.final.table, ())
        )
