"""Studies, estimates and diagnostics in the plain forms of docs/runs.md, which every later release must read."""

import io
import json
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from functools import cache
from hashlib import sha256
from math import isfinite
from pathlib import Path
from typing import IO, Any, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from mflc.compiler.model import Model, Setting
from mflc.grammar.diagnostic import Diagnostic, Span
from mflc.runtime.data.study import RECORD, Reading, Study
from mflc.runtime.fitting.result import Estimate

Record: TypeAlias = dict[str, Any]  # fit for JSON

_digests: WeakKeyDictionary[Study | Estimate, str] = WeakKeyDictionary()


def digest(value: object) -> str:
    return sha256(json.dumps(value).encode()).hexdigest()


@cache
def code_digest() -> str:
    """Of all the source that a fit depends on."""
    root = Path(__file__).parents[1]
    paths = (path for stage in ("grammar", "compiler", "runtime") for path in (root / stage).rglob("[!.]*.py"))
    return digest(sorted(path.read_text(encoding="utf-8") for path in paths))


def study_digest(study: Study) -> str:
    """Of what was read, wherever the file lay."""
    if study not in _digests:
        arrays = {name: sha256(array.tobytes()).hexdigest() for name, array in _arrays(study).items()}
        described = [study.reading.roles, study.reading.covariates, study.reading.units, list(study.reading.doubts)]
        described += [[study_digest(study.whole)]] if study.whole else []
        _digests[study] = digest([arrays, study.ids, list(study.columns), dict(study.levels), described])
    return _digests[study]


def estimate_digest(estimate: Estimate) -> str:
    """Of what it lends to a child."""
    if estimate not in _digests:
        record = encode_estimate(estimate)
        _digests[estimate] = digest([repr(replace(estimate.model, references=(), settings=())), record])
    return _digests[estimate]


def encode_study(study: Study) -> bytes:
    about = {"source": study.source, "ids": study.ids, "columns": list(study.columns), "levels": dict(study.levels)}
    reading = asdict(study.reading) | {"dropped": {why: x.tolist() for why, x in study.reading.dropped.items()}}
    text = json.dumps(about | {"warnings": encode_diagnostics(study.warnings), "reading": reading})
    packed = {"about": text.encode()} | ({"whole": encode_study(study.whole)} if study.whole else {})
    arrays, output = {name: np.frombuffer(content, np.uint8) for name, content in packed.items()}, io.BytesIO()
    np.savez_compressed(output, allow_pickle=False, **arrays, **_arrays(study))
    return output.getvalue()


def decode_study(file: IO[bytes]) -> Study:
    with np.load(file, allow_pickle=False) as arrays:
        about, records = json.loads(arrays["about"].tobytes()), np.zeros(len(arrays["lines"]), RECORD)
        for name in arrays.keys() & set(RECORD.names or ()):
            records[name] = arrays[name]
        return Study(
            about["source"],
            records,
            arrays["starts"],
            tuple(about["ids"]),
            arrays["lines"],
            {name: arrays[f"column_{k}"] for k, name in enumerate(about["columns"])},
            {name: tuple(levels) for name, levels in about["levels"].items()},
            decode_diagnostics(about["warnings"]),
            _decode_reading(about["reading"]),
            decode_study(io.BytesIO(arrays["whole"].tobytes())) if "whole" in arrays else None,
        )


def _decode_reading(record: Record) -> Reading:
    return replace(
        Reading(**record),
        dropped={why: np.array(lines, np.int64) for why, lines in record["dropped"].items()},
        notes=tuple(record["notes"]),
        changing=tuple(record["changing"]),
        doubts=dict(zip(record["doubts"], decode_diagnostics(record["doubts"].values()), strict=True)),
    )


def _arrays(study: Study) -> dict[str, NDArray[Any]]:
    fields = {name: study.records[name] for name in RECORD.names or ()}
    columns = {f"column_{k}": column for k, column in enumerate(study.columns.values())}
    return {"starts": study.starts, "lines": study.lines, **fields, **columns}


def encode_estimate(estimate: Estimate) -> Record:
    """To the last bit, so that a child starts from a stored parent as from a fresh one."""
    return {
        "ofv": _number(estimate.ofv),
        "converged": bool(estimate.converged),
        "failure": estimate.failure,
        "parameters": {name: _number(value) for name, value in estimate.parameters.items()},
        "fixed": sorted(estimate.fixed),
        "random_class": sorted(estimate.random_class),
        "references": {name: x if isinstance(x, str) else float(x) for name, x in estimate.model.references},
        "best_modes": bool(estimate.model.best_modes),
        "n_subjects": int(estimate.n_subjects),
        "n_observations": int(estimate.n_observations),
        "jacobian": _number(estimate.jacobian),
        "starts": int(estimate.starts),
        "evaluations": int(estimate.evaluations),
        "warnings": encode_diagnostics(estimate.warnings),
        "etas": {name: _packed(values) for name, values in estimate.etas.items()},
        "subject_ofvs": _packed(estimate.subject_ofvs),
        "levels": {str(dvid): float(level) for dvid, level in estimate.levels.items()},
    } | ({} if estimate.ofv_error is None else {"ofv_error": float(estimate.ofv_error)})


def decode_estimate(record: Mapping[str, Any], model: Model) -> Estimate:
    """`model` is the one that was proposed, before it had estimates."""
    parameters, fixed = {name: float(x) for name, x in record["parameters"].items()}, frozenset(record["fixed"])
    settings = tuple(Setting(name, value, name in fixed) for name, value in parameters.items()) or model.settings
    references = tuple(record["references"].items())
    return Estimate(
        replace(model, references=references, best_modes=record["best_modes"], settings=settings),
        float(record["ofv"]),
        record["converged"],
        record["failure"],
        parameters,
        fixed,
        frozenset(record["random_class"]),
        record["n_subjects"],
        record["n_observations"],
        float(record["jacobian"]),
        {name: _unpacked(text) for name, text in record["etas"].items()},
        _unpacked(record["subject_ofvs"]),
        record["starts"],
        record["evaluations"],
        decode_diagnostics(record["warnings"]),
        record.get("ofv_error"),
        {int(dvid): level for dvid, level in record.get("levels", {}).items()},
    )


def encode_diagnostics(diagnostics: Iterable[Diagnostic]) -> list[Record]:
    return [asdict(diagnostic) for diagnostic in diagnostics]


def decode_diagnostics(records: Iterable[Record]) -> tuple[Diagnostic, ...]:
    return tuple(
        Diagnostic(r["code"], r["message"], r["span"] and Span(**r["span"]), r["hint"], r["severity"]) for r in records
    )


def _number(value: float) -> float | str:
    return float(value) if isfinite(value) else str(float(value))


def _packed(values: NDArray[np.float64]) -> str:
    return b64encode(values.astype("<f8").tobytes()).decode()


def _unpacked(text: str) -> NDArray[np.float64]:
    return np.frombuffer(b64decode(text), "<f8").astype(np.float64)
