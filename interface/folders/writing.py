"""A fit or a run into its folder: what was asked before the work, and the outcome after it."""

import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

import pandas as pd

from mflc.compiler.writer import write
from mflc.folders.folder import (
    CANDIDATES,
    DATA,
    FINAL,
    FITS,
    REPORT,
    RESULT,
    SPEC,
    STUDY,
    Folder,
    file_digest,
    locked,
    path_from,
)
from mflc.grammar.formula import Text
from mflc.inputs.asked import Inputs
from mflc.results.fits import Fit, Run
from mflc.results.tables import FORMAT, to_csv, to_json
from mflc.runtime import storage
from mflc.runtime.data.study import Study
from mflc.runtime.fitting.result import Estimate
from mflc.runtime.formats.frames import frame_text
from mflc.runtime.search import Progress
from mflc.runtime.storage import Record
from mflc.runtime.work.jobs import Fitting
from mflc.runtime.work.workers import Workers

SEED = 0
_LIBRARIES = ("mflc", "casadi", "llvmlite", "numba", "numpy", "pandas", "scipy", "sympy")


@dataclass(frozen=True)
class Recording:
    folder: Folder
    data: str  # as final.mfl names it

    def finish(self, result: Run | Fit, workers: Workers) -> None:
        """The outcome comes first, so that `load` gives the whole result even if a summary cannot be written."""
        keys = {future.result(): key for key, future in workers.futures.items()}

        def key_of(estimate: Estimate) -> str:
            if estimate not in keys:  # a step has made it from another
                keys[estimate], job = storage.estimate_digest(estimate), Fitting(estimate.model)
                assert workers.journal
                workers.journal.add(keys[estimate], job.describe(), job.encode(estimate))
            return keys[estimate]

        self.folder.update(outcome=_outcome(result, key_of))
        final = result.final
        files = {FINAL: f"# {final.summary}\n" + write(final.model, self.data)} if final.status != "failed" else {}
        if isinstance(result, Run):
            rows = result.rows([result.start, *result.candidates])
            files[CANDIDATES] = to_csv([list(rows[0]), *(row.values() for row in rows)])
        files[RESULT] = to_json({"format": FORMAT} | result.to_dict())
        self.folder.publish({name: text.encode() for name, text in files.items()})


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
        yield Recording(folder, source)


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
