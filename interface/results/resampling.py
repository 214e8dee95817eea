"""What resampling gives: a bootstrap, case deletions, or repeated searches. Each is made from its plain records."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from mflc.compiler.summary import features_of
from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import Diagnostic, count
from mflc.inputs.arguments import checking
from mflc.inputs.loading import Data
from mflc.results.fits import Fit, Run
from mflc.results.tables import FORMAT, diagnostics_json, finite, frame, page
from mflc.runtime.evaluation import regimen, simulation
from mflc.runtime.evaluation.resampling import Resampler, prediction_band

Record = dict[str, Any]
STATUSES = ("converged", "boundary", "not converged", "failed")
INFLUENTIAL = 3.84  # the others' fall in OFV; the 95% point of χ² with one degree of freedom
OUTLYING = 0.01  # shared among the subjects, as a limit for p
_TAIL = 5  # samples beyond each end of an interval, below which that end is rough


@dataclass(frozen=True, eq=False, repr=False)
class Resampled:
    kind: ClassVar[str]
    unit: ClassVar[str]
    source: Fit | Run
    options: Mapping[str, Any]
    records: Sequence[Record]  # one for each sample or subject, failed or not
    notes: tuple[Diagnostic, ...] = ()  # warnings that the records do not show
    path: Path | None = None  # of its JSON file in the run folder

    @property
    def fit(self) -> Fit:
        return self.source.final

    @property
    def counts(self) -> dict[str, int]:
        """By status. All but the failed enter the statistics."""
        return {status: sum(record["status"] == status for record in self.records) for status in STATUSES}

    @property
    def summary(self) -> str:
        counts = ", ".join(f"{n:,} {status}" for status, n in self.counts.items() if n or status == "failed")
        return f"{count(len(self.records), self.unit)}: {counts.replace('boundary', 'at a boundary')}"

    @property
    def warnings(self) -> tuple[Diagnostic, ...]:
        return (*self.notes, *self._warnings())

    def _warnings(self) -> list[Diagnostic]:
        found = []
        for status, words in zip(
            STATUSES[1:],
            ("ended at a boundary, and are kept", "did not converge, and are kept", "failed, and give no values"),
            strict=True,
        ):
            if reasons := Counter(record["reason"] for record in self.records if record["status"] == status):
                reason, times = reasons.most_common(1)[0]
                message = (
                    f"{reasons.total():,} of {count(len(self.records), self.unit)} {words}; in {times:,}, {reason}"
                )
                hint = self._stratify if "reference level" in (reason or "") else None
                found.append(Diagnostic(f"resample-{status.replace(' ', '-')}", message, None, hint, "warning"))
        return found

    @property
    def _stratify(self) -> str | None:
        return "--stratify keeps each category in every sample" if "stratify" in self.options else None

    def rows(self) -> dict[str, list[Record]]:
        """Each table by name, the main one first, with None for what is unknown."""
        raise NotImplementedError

    @property
    def table(self) -> pd.DataFrame:
        return self._frame(next(iter(self.rows())))

    def _frame(self, name: str) -> pd.DataFrame:
        table = frame(self.rows()[name])
        blank = table.columns[table.isna().all()].difference(["reason", "parameter", "description"])
        return table.astype(dict.fromkeys(blank, float))

    def _spread(self, record: Record) -> Record:
        """With a column for each estimated parameter."""
        values = {name: record["parameters"].get(name) for name in self._names}
        return {key: value for key, value in record.items() if key != "parameters"} | values

    @cached_property
    def _names(self) -> list[str]:
        return [name for name in self.fit.estimate.parameters if name not in self.fit.estimate.fixed]

    def to_dict(self) -> Record:
        tables = {name: rows for name, rows in self.rows().items() if name not in ("samples", "estimates")}
        head = {"format": FORMAT, "kind": self.kind, "options": dict(self.options), "counts": self.counts}
        return head | tables | {"records": list(self.records), "warnings": diagnostics_json(self.warnings)}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.summary}>"

    def _repr_html_(self) -> str:
        return page(self.summary, self.table, self.warnings)


class _Drawn(Resampled):
    @property
    def samples(self) -> pd.DataFrame:
        """A row for each sample, with its status and the reason for it."""
        return self._frame("samples")

    @checking
    def ids(self, sample: int) -> list[str]:
        """The subjects of this sample, counted from 1."""
        study = self.fit.study
        assert study
        draws = Resampler.of(study, self.options["seed"], self.options["stratify"])
        return [study.ids[i] for i in sorted(draws.subjects(sample))]


class Bootstrap(_Drawn):
    kind, unit = "bootstrap", "sample"

    @property
    def correlations(self) -> pd.DataFrame:
        return self._frame("correlations").set_index("parameter").rename_axis(None)

    @checking
    def predict(self, design: Data | None = None) -> pd.DataFrame:
        """The typical prediction with its interval, at the samples of the study or of the dataset `design`."""
        model = self.fit.model
        new = None if design is None else regimen.read_design(design, model.data)
        whole = [r["parameters"] for r in self.records if len(r["parameters"]) == len(self._names)]
        if not whole:
            refuse("resampling", "no sample gives every parameter", None, self._stratify)
        return prediction_band(simulation.population(model, self.fit.study, new), whole, self.options["level"])

    def rows(self) -> dict[str, list[Record]]:
        return self._rows

    @cached_property
    def _rows(self) -> dict[str, list[Record]]:
        samples = [self._spread(record) for record in self.records]
        values, level, parameters = frame(samples)[self._names].astype(float), self.options["level"], []
        for name in self._names:
            x, estimate = values[name].dropna(), self.fit.parameters[name]
            lower, median, upper = x.quantile([(1 - level) / 2, 0.5, (1 + level) / 2])
            found = {"estimate": estimate, "median": median, "lower": lower, "upper": upper, "se": x.std()}
            found |= {"rse": x.std() / (abs(estimate) or float("nan")), "bias": x.mean() - estimate}
            parameters.append({"parameter": name} | {key: finite(x) for key, x in found.items()} | {"n": len(x)})
        pairs = values.corr().to_dict("index")
        correlations: list[Record] = [
            {"parameter": a} | {str(b): finite(r) for b, r in row.items()} for a, row in pairs.items()
        ]
        return {"parameters": parameters, "correlations": correlations, "samples": samples}

    def _warnings(self) -> list[Diagnostic]:
        found, fitted, level = super()._warnings(), len(self.records) - self.counts["failed"], self.options["level"]
        if short := [f"{r['parameter']} in {fitted - r['n']:,}" for r in self.rows()["parameters"] if r["n"] < fitted]:
            message = f"samples that lack a category or a covariate's spread give no estimate: {', '.join(short)}"
            found.append(Diagnostic("resample-lacking", message, None, self._stratify, "warning"))
        if fitted < (needed := round(2 * _TAIL / (1 - level))):
            message = f"with {count(fitted, 'sample')}, the ends of a {100 * level:g}% interval are rough"
            found.append(Diagnostic("resample-few", message, None, f"take {needed:,} or more", "warning"))
        return found


class Influence(Resampled):
    kind, unit = "influence", "deletion"

    @property
    def estimates(self) -> pd.DataFrame:
        """The others' estimates, for each deleted subject."""
        return self._frame("estimates")

    @property
    def influential(self) -> list[str]:
        return [row["ID"] for row in self.rows()["subjects"] if row["influential"]]

    @property
    def outlying(self) -> list[str]:
        return [row["ID"] for row in self.rows()["subjects"] if row["outlying"]]

    def rows(self) -> dict[str, list[Record]]:
        """The most influential first. A subject without whom the fit fails leads."""
        ordered = sorted(self.records, key=lambda r: (r["dofv"] is not None, -(r["dofv"] or 0)))
        subjects = [
            {key: value for key, value in r.items() if key not in ("parameters", "ofv", "status", "reason")}
            | {"influential": r["dofv"] is None or r["dofv"] > INFLUENTIAL or len(r["parameters"]) < len(self._names)}
            | {"outlying": r["p"] is not None and r["p"] < OUTLYING / self.fit.n_subjects}
            | {"status": r["status"], "reason": r["reason"]}
            for r in ordered
        ]
        estimates = [self._spread({key: r[key] for key in ("ID", "ofv", "parameters")}) for r in self.records]
        return {"subjects": subjects, "estimates": estimates}

    def _warnings(self) -> list[Diagnostic]:
        found = super()._warnings()
        for r in (r for r in self.records if r["status"] != "failed"):
            if lost := [name for name in self._names if name not in r["parameters"]]:
                message = f"{', '.join(lost)} cannot be estimated without ID {r['ID']}"
                found.append(Diagnostic("resample-lacking", message, severity="warning"))
        return found


class Stability(_Drawn):
    kind, unit = "stability", "sample"

    @property
    def models(self) -> pd.DataFrame:
        """How often each whole model won."""
        return self._frame("models")

    @property
    def frequency(self) -> float | None:
        """How often the run's own winner won."""
        share: float | None = next(row["frequency"] for row in self.rows()["models"] if row["chosen"])
        return share

    def rows(self) -> dict[str, list[Record]]:
        """Frequencies are of the searches that ended with a model. A feature that every model has is left out."""
        assert isinstance(self.source, Run)
        ended = [r for r in self.records if r["status"] != "failed"]
        own, weights = features_of(self.fit.model), self.source.certainty.features
        times = Counter(feature for r in ended for feature in r["features"])

        def shares(n: int) -> Record:
            return {"count": n, "frequency": n / len(ended) if ended else None}

        features = [
            {"feature": f, "chosen": f in own} | shares(times[f]) | {"bic_weight": weights.get(f, float(f in own))}
            for f in sorted({*times, *own, *weights}, key=lambda f: (-times[f], f not in own, f))
            if f in weights or f not in own or times[f] < len(ended)
        ]
        names = {frozenset(r["features"]): r["description"] for r in ended[::-1]}
        names[frozenset(own)], wins = self.fit.description, Counter(frozenset(r["features"]) for r in ended)
        models = [
            {"description": names[model], "chosen": model == set(own)} | shares(wins[model])
            for model in sorted(names, key=lambda model: (-wins[model], names[model]))
        ]
        samples = [{key: x for key, x in r.items() if key not in ("features", "mfl")} for r in self.records]
        return {"features": features, "models": models, "samples": samples}
