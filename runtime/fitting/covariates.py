"""The columns that a model reads: their centres and levels, their missing values, and formulas in them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from mflc.compiler.covariates import Covariate, Level
from mflc.compiler.statistics import TIME_AFTER_DOSE
from mflc.grammar.diagnostic import Diagnostic, Span
from mflc.grammar.formula import Apply, Formula, Name, Number, Text
from mflc.runtime.arrays import Floats, Mask, median
from mflc.runtime.data.columns import category_key
from mflc.runtime.data.formulas import OPERATIONS
from mflc.runtime.data.study import Study, per_study

MAX_LEVELS = 50


@np.errstate(all="ignore")
def calculate(formula: Formula, values: Mapping[str, Floats | float]) -> Floats:
    return _value(formula, values)


def _value(formula: Formula, values: Mapping[str, Floats | float]) -> Floats:
    if isinstance(formula, Apply):
        operation = np.where if formula.operator == "IF" else OPERATIONS[formula.operator]
        return np.asarray(operation(*[_value(argument, values) for argument in formula.arguments]), float)
    assert isinstance(formula, Name | Number)
    return np.asarray(values[formula.name] if isinstance(formula, Name) else formula.value, float)


@dataclass
class Columns:
    """Complete columns for one model, with what was wrong in them."""

    study: Study
    values: dict[str, Floats] = field(default_factory=dict)
    diagnostics: list[Diagnostic] = field(default_factory=list)

    def add(self, name: str, reference: Level | None, *, categorical: bool) -> Covariate:
        covariate, self.values[name], diagnostics = _covariate(self.study, name, reference, categorical)
        self.diagnostics += diagnostics
        return covariate

    def learn(self, name: str, reference: Level | None, categorical: bool) -> tuple[Covariate, Floats]:
        """The facts of a column, and its values with the gaps filled."""
        study, design = self.study, self.study.design
        column = (
            design.time_after_dose if name == TIME_AFTER_DOSE and name not in study.columns else study.columns[name]
        )
        labels, known = study.levels.get(name), ~np.isnan(column)
        if not known.any():
            self.fault("covariate-empty", f"the column {name} has no values")
            column, known = np.ones_like(column), ~known
        distinct = np.unique(column[known])
        if categorical or labels:
            held = np.unique(design.subject[known] * len(distinct) + distinct.searchsorted(column[known]))
            centre = distinct[np.bincount(held % len(distinct)).argmax()]  # the level that most subjects have
        elif name == TIME_AFTER_DOSE:
            centre = median(design.sampling_times)
        else:
            centre = study.median(name)
        if reference is not None:
            centre = self._code(name, reference)
        if categorical and len(distinct) > MAX_LEVELS:
            self.fault("covariate-levels", f"{name} has {len(distinct)} levels, and a category may have {MAX_LEVELS}")
            distinct = distinct[:1]

        def level(code: float) -> Level:
            return labels[int(code)] if labels and 0 <= code < len(labels) else float(code)

        filled = column if known.all() else self._filled(name, column, centre, level(centre))
        levels = tuple(map(level, distinct)) if categorical else ()
        stated = reference if isinstance(reference, str) and centre < 0 else level(centre)
        return Covariate(stated, float(distinct[0]), float(distinct[-1]), levels), filled

    def resolve(self, formula: Formula) -> Formula:
        """Replaces each largest part that depends on columns alone by a column of its own."""
        if not isinstance(formula, Apply):
            return self._coded(formula)
        names = formula.names()
        if self.values.keys().isdisjoint(names) and Text not in map(type, formula.leaves):
            return formula
        if not names or not self.values.keys() >= set(names):
            return Apply(formula.operator, tuple(map(self.resolve, formula.arguments)))
        if (text := str(formula)) not in self.values:
            self.values[text] = calculate(self._coded(formula), self.values)
        return Name(text)

    def fault(self, code: str, message: str, hint: str | None = None, record: int | None = None) -> None:
        self.diagnostics.append(Diagnostic(code, message, self._span(record), hint))

    def refuse(self, rows: Mask, code: str, message: str, hint: str | None = None) -> None:
        """A fault at the first of these records, if there is any."""
        if rows.any():
            self.fault(code, message, hint, int(rows.argmax()))

    def warn(self, code: str, message: str, hint: str | None = None, record: int | None = None) -> None:
        self.diagnostics.append(Diagnostic(code, message, self._span(record), hint, "warning"))

    def _span(self, record: int | None) -> Span:
        return Span(self.study.source, 1) if record is None else self.study.span(record)

    def _coded(self, formula: Formula) -> Formula:
        """With the code of each category in place of its text."""
        match formula:
            case Apply("==" | "!=" as operator, (Name(name), Text(value)) | (Text(value), Name(name))):
                return Apply(operator, (Name(name), Number(self._code(name, value))))
            case Apply(operator, arguments):
                return Apply(operator, tuple(map(self._coded, arguments)))
            case Text():
                self.fault("formula-text", f"the text {formula} can only be compared with a column, by == or !=")
                return Number(1)
            case Name(name) if name in self.study.levels and name in self.values:
                message = f'{name} holds text, such as "{self.study.levels[name][-1]}", but the model needs a number'
                self.fault("covariate-text", message, f'use the effect CAT, or compare as in {name} == "..."')
        return formula

    def _code(self, name: str, level: Level) -> float:
        labels = self.study.levels.get(name, ())
        if not labels and not isinstance(level, str):
            return level
        keys, wanted = [category_key(label) for label in labels], category_key(str(level).removesuffix(".0"))
        if wanted in keys:
            return float(keys.index(wanted))
        self.warn("covariate-level", f'{name} is never "{level}"', "it holds " + (", ".join(labels[:10]) or "numbers"))
        return -1.0 if labels else -np.inf

    def _filled(self, name: str, column: Floats, centre: float, reference: Level) -> Floats:
        """A gap takes the subject's value before it, else after it, else the reference."""
        subject = self.study.design.subject
        filled = pd.Series(column).groupby(subject).ffill().groupby(subject).bfill().to_numpy()
        shown = reference if isinstance(reference, str) else f"{reference:g}"
        for rows, remedy in (
            (np.isnan(column) & ~np.isnan(filled), "the subject's value before it, or else after it"),
            (np.isnan(filled), f"the reference value {shown}"),
        ):
            if rows.any():
                ids = [self.study.ids[i] for i in np.unique(subject[rows])]
                listed = ", ".join(ids[:8]) + (f" and {len(ids) - 8} more" if len(ids) > 8 else "")
                self.warn(
                    "covariate-missing", f"a missing {name} takes {remedy} (ID {listed})", record=int(rows.argmax())
                )
        return np.where(np.isnan(filled), centre, filled)


@per_study
def _covariate(
    study: Study, name: str, reference: Level | None, categorical: bool
) -> tuple[Covariate, Floats, list[Diagnostic]]:
    columns = Columns(study)
    return *columns.learn(name, reference, categorical), columns.diagnostics
