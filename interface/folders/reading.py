"""A result out of its run folder. Opening one neither fits nor searches."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from mflc.compiler.model import Model
from mflc.compiler.reading.spec import parse_spec, read_space
from mflc.folders.folder import FITS, MANIFEST, STUDY, read_manifest
from mflc.grammar.arguments import refuse
from mflc.grammar.diagnostic import Diagnostic, raise_errors
from mflc.grammar.sources import Source
from mflc.inputs.asked import Inputs
from mflc.results.fits import Decision, Fit, Run
from mflc.runtime import storage
from mflc.runtime.data.study import Study
from mflc.runtime.ranking import mixed_bic, standing
from mflc.runtime.storage import Record
from mflc.runtime.work.journal import entries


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
