"""Bootstraps, case deletions, repeated searches and profiles in the folder of the fit or run that they are of."""

import json
from pathlib import Path
from typing import Any

from mflc.folders.folder import FITS, Folder, is_intact, read_manifest
from mflc.results.fits import Fit, Run
from mflc.results.identification import Identification
from mflc.results.resampling import Bootstrap, Influence, Record, Resampled, Stability
from mflc.results.tables import to_csv, to_json
from mflc.runtime.storage import code_digest, decode_diagnostics, encode_diagnostics
from mflc.runtime.work.journal import entries

_KINDS = {kind.kind: kind for kind in (Bootstrap, Influence, Stability, Identification)}


def holds(manifest: Record, path: Path, source: Fit | Run) -> bool:
    """Whether the folder still has this result. Another run may have taken its place since it was opened."""
    if "outcome" not in manifest and isinstance(source, Run):
        return False
    if isinstance(source, Run) and source.inputs:
        asked = manifest["inputs"]
        if any(asked[part] != getattr(source.inputs, part) for part in ("spec", "start", "options")):
            return False
    elif manifest.get("inputs", {}).get("command") != "fit":
        return False
    key = manifest["outcome"]["fits"][0]["key"] if "outcome" in manifest else None
    stored: Record = next((e["result"] for e in entries(path / FITS) if key in (None, e["key"])), {})
    return (stored.get("ofv"), stored.get("parameters")) == (source.final.ofv, source.final.parameters)


def keep(result: Resampled, folder: Folder) -> Path:
    """Under a number of its own, unless the very same files are there."""
    texts = {".json": to_json(result.to_dict() | {"notes": encode_diagnostics(result.notes), "code": code_digest()})}
    for name, rows in result.rows().items():
        texts[f"-{name}.csv"] = to_csv([rows[0], *(row.values() for row in rows)] if rows else [])
    name = folder.publish_numbered(result.kind, texts).name
    folder.update(resampled=[*(other for other in folder.manifest.get("resampled", ()) if other != name), name])
    return folder.path / name


def stored(source: Fit | Run) -> tuple[Resampled, ...]:
    """What the folder keeps of this fit or run, the latest last. A file that was edited or removed is passed over."""
    path = source.folder
    if not (path and (manifest := read_manifest(path)) and "resampled" in manifest and holds(manifest, path, source)):
        return ()
    found = []
    for file in (path / name for name in manifest["resampled"]):
        if is_intact(file, manifest):
            about: dict[str, Any] = json.loads(file.read_bytes())
            notes = decode_diagnostics(about["notes"])
            found.append(_KINDS[about["kind"]](source, about["options"], about["records"], notes, file))
    return tuple(found)
