"""Results into a run folder, and out of it again. Opening one neither fits nor searches."""

from __future__ import annotations

import os
import platform
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import BadZipFile

from mflc.api.report import add_report
from mflc.compiler.model import Model
from mflc.compiler.reading.spec import parse_spec, read_space
from mflc.compiler.writer import write
from mflc.folders.folder import (
    CANDIDATES,
    DATA,
    FINAL,
    FITS,
    MANIFEST,
    REPORT,
    RESULT,
    SPEC,
    STUDY,
    Folder,
    file_digest,
    locked,
    path_from,
    read_manifest,
)
from mflc.folders.inputs import Inputs
from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import Diagnostic, raise_errors
from mflc.grammar.formula import Text
from mflc.grammar.sources import Source
from mflc.results.fits import FORMAT, Decision, Fit, Run
from mflc.results.tables import to_csv, to_json
from mflc.runtime import storage
from mflc.runtime.data.study import Study
from mflc.runtime.fitting.result import Estimate
from mflc.runtime.formats.frames import frame_text
from mflc.runtime.ranking import mixed_bic, standing
from mflc.runtime.search import Progress
from mflc.runtime.storage import Record
from mflc.runtime.work.jobs import Fitting
from mflc.runtime.work.journal import Journal, entries
from mflc.runtime.work.workers import Workers

if TYPE_CHECKING:
    import pandas as pd

SEED = 0
_LIBRARIES = ("mflc", "casadi", "llvmlite", "numba", "numpy", "pandas", "scipy", "sympy")


@dataclass(frozen=True)
class Recording:
    folder: Folder
    journal: Journal
    data: str  # as final.mfl names it
    report: bool
    progress: Progress

    def finish(self, result: Run | Fit, workers: Workers) -> None:
        """The outcome comes first, so that `load` gives the whole result even if a summary cannot be written."""
        keys = {future.result(): key for key, future in workers.futures.items()}

        def key_of(estimate: Estimate) -> str:
            if estimate not in keys:  # a step has made it from another
                keys[estimate], job = storage.estimate_digest(estimate), Fitting(estimate.model)
                self.journal.add(keys[estimate], job.describe(), job.encode(estimate))
            return keys[estimate]

        self.folder.update(outcome=_outcome(result, key_of))
        final = result.final
        files = {FINAL: f"# {final.summary}\n" + write(final.model, self.data)} if final.status != "failed" else {}
        if isinstance(result, Run):
            rows = result.rows([result.start, *result.candidates])
            files[CANDIDATES] = to_csv([list(rows[0]), *(row.values() for row in rows)])
        files[RESULT] = to_json({"format": FORMAT} | result.to_dict())
        self.folder.publish({name: text.encode() for name, text in files.items()})
        if self.report:
            add_report(result, self.folder, self.progress)


@contextmanager
def recording(
    path: Path,
    inputs: Inputs,
    data: Path | pd.DataFrame,
    study: Study,
    written: str | None,
    progress: Progress,
    report: bool,
) -> Iterator[Recording]:
    """`written` is the spec, if mflc wrote it."""
    records = Path(study.source)  # not `data`, if that is a .datainfo
    read = [*map(Path, inputs.sources), *([data, records] if isinstance(data, Path) else [])]
    source = path_from(path, data) if isinstance(data, Path) else DATA
    files = {} if isinstance(data, Path) else {DATA: frame_text(data).encode()}
    files |= {SPEC: f"DATA({Text(source)})\n{written}".encode()} if written else {}
    parts = {"spec": [inputs.spec, inputs.start], "options": [inputs.command, inputs.options]}
    identity = {name: storage.digest(part) for name, part in parts.items()}
    identity |= {"data": storage.study_digest(study), "code": storage.code_digest()}
    about = {
        "id": identity,
        "inputs": asdict(inputs),
        "written_spec": written,
        "data": {"path": source, "sha256": file_digest(records) if records in read and records.is_file() else None},
        "versions": _versions(),
        "seed": SEED,
    }
    with locked(path) as folder:
        before = folder.manifest.get("id", {})
        outputs = [STUDY, FITS, RESULT, FINAL, *files, *[CANDIDATES] * (inputs.command == "run"), *[REPORT] * report]
        if aside := folder.begin(about, outputs, read):
            changed = " and ".join(name for name in identity if identity[name] != before.get(name))
            changed = changed.replace("code", "version of mflc")
            progress.note(f"The run in {path} differs in its {changed}, and has been moved to {aside}")
        files |= {} if folder.owns(STUDY) else {STUDY: storage.encode_study(study)}
        folder.publish(files)
        journal = folder.journal()
        if journal.keys:
            progress.note(f"Resuming: {path} holds {len(journal.keys)} finished fit{'s' * (len(journal.keys) > 1)}.")
        yield Recording(folder, journal, source, report, progress)


@cache
def _versions() -> dict[str, str]:
    return {name: version(name) for name in _LIBRARIES} | {"python": platform.python_version()}


def _outcome(result: Run | Fit, key_of: Callable[[Estimate], str]) -> Record:
    def entry(fit: Fit) -> Record:
        return {"key": key_of(fit.estimate), "step": fit.step, "layer": fit.layer, "screened": fit.screened}

    warnings = storage.encode_diagnostics(result.warnings)
    if isinstance(result, Fit):
        return {"fits": [entry(result)], "warnings": warnings}
    number = {fit: k for k, fit in enumerate(dict.fromkeys((*result.ranking, *(d.fit for d in result.decisions))))}
    return {
        "fits": [entry(fit) for fit in number],
        "ranked": len(result.ranking),
        "start": number[result.start],
        "candidates": [number[fit] for fit in result.candidates],
        "decisions": [
            {"step": d.step, "path": d.path, "action": d.action, "reason": d.reason, "fit": number[d.fit]}
            for d in result.decisions
        ],
        "warnings": warnings,
    }


def open_folder(folder: str | os.PathLike[str]) -> Run | Fit:
    path = Path(folder)
    try:
        if (manifest := read_manifest(path)) is None:
            refuse("not-a-run", f"{path} is not a run folder: it has no {MANIFEST} that mflc wrote", None)
        finished = {entry["key"]: entry for entry in entries(path / FITS)}
        if "inputs" not in manifest and "outcome" not in manifest:
            refuse("not-a-run", f"{path} holds designs, and no fit", None, "give mflc fit or mflc run an --out")
        if not finished and "outcome" not in manifest:
            refuse("not-a-run", f"no fit in {path} has finished", None, "repeat the command")
        with (path / STUDY).open("rb") as file:
            study = storage.decode_study(file)
        return _Reader(path, manifest, finished, study).result()
    except (OSError, KeyError, ValueError, EOFError, BadZipFile) as error:
        cause = f"{error.strerror}: {error.filename}" if isinstance(error, OSError) else "it is damaged"
        hint = f"delete {path / STUDY} if it is there, and repeat the command: no sound fit is lost"
        refuse("unreadable", f"cannot read the run in {path}: {cause}", None, hint)


@dataclass(frozen=True)
class _Reader:
    path: Path
    manifest: Mapping[str, Any]
    finished: Mapping[str, Record]
    study: Study

    def fit(self, key: str, step: str | None, layer: int | None, screened: bool) -> Fit:
        job, result = self.finished[key]["job"], self.finished[key]["result"]
        estimate = storage.decode_estimate(result, _model(job["model"]))
        evaluated = job.get("evaluate", False)
        return Fit(estimate, mixed_bic(estimate), estimate.warnings, evaluated, step, layer, screened, self.study)

    def result(self) -> Run | Fit:
        inputs = Inputs(**self.manifest["inputs"])
        outcome = self.manifest.get("outcome") or self._so_far()
        fits, warnings = (
            [self.fit(**entry) for entry in outcome["fits"]],
            storage.decode_diagnostics(outcome["warnings"]),
        )
        if inputs.command == "fit":
            return replace(fits[0], warnings=warnings, folder=self.path)
        complete, ranking = "outcome" in self.manifest, fits[: outcome["ranked"]]
        return Run(
            fits[outcome["start"]],
            tuple(fits[k] for k in outcome["candidates"]),
            tuple(ranking if complete else sorted(ranking, key=lambda fit: (fit.screened, standing(fit.estimate)))),
            warnings,
            tuple(Decision(**d | {"fit": fits[d["fit"]]}) for d in outcome["decisions"]),
            self.manifest["written_spec"],
            inputs,
            self.path,
            complete,
        )

    def _so_far(self) -> Record:
        """Each model's best fit, in the order of its first, after the start model."""
        models: dict[str, list[Record]] = {}
        for entry in sorted(self.finished.values(), key=lambda entry: entry["job"].get("layer") != 0):
            models.setdefault(entry["job"]["model"], []).append(entry)
        fits = []
        for first, *others in models.values():
            best = min((first, *others), key=lambda e: (e["job"].get("effort") == "screen", float(e["result"]["ofv"])))
            place = {name: first["job"].get(name) for name in ("step", "layer")}
            fits.append({"key": best["key"], **place, "screened": best["job"].get("effort") == "screen"})
        message = "this run has not finished, so its final model is only the best so far"
        warning = Diagnostic("partial-run", message, None, "repeat its command to finish it", "warning")
        return {
            "fits": fits,
            "ranked": len(fits),
            "start": 0,
            "candidates": range(1, len(fits)),
            "decisions": [],
            "warnings": storage.encode_diagnostics([warning]),
        }


def _model(text: str) -> Model:
    """Without the checks of a new spec, which a later release may tighten."""
    space, faults = read_space(parse_spec(Source(text)), None, None)
    raise_errors(faults)
    return space.model()
