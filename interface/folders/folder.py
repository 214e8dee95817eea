"""The run folder. A file in it is replaced only if mflc wrote it and nobody has changed it since.

run.json lists a file before it is written, and each is written by a rename, so a run may be killed at any moment.
"""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from hashlib import sha256
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mflc.grammar.arguments import refuse
from mflc.grammar.formula import Text
from mflc.results.tables import FORMAT, to_json

if TYPE_CHECKING:
    from mflc.runtime.work.journal import Journal

MANIFEST, STUDY, FITS, EARLIER = "run.json", "study.npz", "fits.jsonl", "earlier"
RESULT, FINAL, CANDIDATES, DATA, SPEC = "result.json", "final.mfl", "candidates.csv", "data.csv", "spec.mfl"
REPORT = "report.html"
_LOCK, _DRAFT = ".mflc-lock", ".mflc-draft"
_ELSEWHERE = "move it, or choose another folder"


def read_manifest(path: Path) -> dict[str, Any] | None:
    """None if the folder has no run.json of mflc's."""
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    if not (isinstance(manifest, dict) and manifest.get("program") == "mflc"):
        return None
    if manifest["format"] != FORMAT:
        message = f"{path} has format {manifest['format']}, and this mflc reads up to {FORMAT}"
        refuse("folder-format", message, None, "upgrade mflc")
    return manifest


@contextmanager
def locked(path: Path) -> Iterator[Folder]:
    """The folder, for this process alone. The system frees the lock when the process ends, however it does."""
    from filelock import FileLock, Timeout

    lock = FileLock(path / _LOCK, blocking=False)
    with _writing(path):
        path.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except Timeout:
            refuse("folder-in-use", f"another run is using {path}", None, "wait for it, or choose another folder")
    try:
        with _writing(path):
            folder = Folder(path)
        yield folder
    finally:
        lock.release()


def locked_if_any(path: Path | None) -> AbstractContextManager[Folder | None]:
    return nullcontext() if path is None else locked(path)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        refuse("output", f"cannot write to {path}: {error.strerror}", None)


class Folder:
    def __init__(self, path: Path) -> None:
        self.path, self.manifest = path, read_manifest(path) or {}
        if not self.manifest and os.path.lexists(path / MANIFEST):
            refuse("output", f"{path / MANIFEST} exists and is not as an mflc run left it", None, _ELSEWHERE)
        if "moving" in self.manifest:
            self._move()

    def begin(self, about: Mapping[str, Any], outputs: Collection[str], inputs: Iterable[Path]) -> Path | None:
        """Goes on with the run that is here if it has the same `id`. Otherwise sets that one aside, and says where.

        Refuses, before any work, a folder that cannot take the outputs. No input is moved or replaced.
        """
        with _writing(self.path):
            read = {os.path.realpath(path) for path in inputs}
            held = [n for n in (*self.manifest.get("files", ()), *outputs) if os.path.realpath(self.path / n) in read]
            self.claim(outputs)
            for name in set(held) & set(outputs):
                refuse("output", f"{self.path / name} is an input, and the result would replace it", None, _ELSEWHERE)
            aside = None
            if self.manifest and self.manifest["id"] != about["id"]:
                aside = next(p for n in count(1) if not os.path.lexists(p := self.path / EARLIER / str(n)))
                aside.mkdir(parents=True)
                self.update(moving={"to": aside.name, "but": held})
                self._move()
            self.manifest = {"program": "mflc", "format": FORMAT, **about, "files": {}} | self.manifest
            self.update(**about)
        return aside

    def claim(self, names: Iterable[str]) -> None:
        for name in names:
            if os.path.lexists(self.path / name) and not self.owns(name):
                refuse("output", f"{self.path / name} exists and is not as an mflc run left it", None, _ELSEWHERE)

    def owns(self, name: str) -> bool:
        """A journal has no digest, as it grows."""
        path, digests = self.path / name, self.manifest.get("files", {}).get(name, ())
        plain = path.parent == self.path and path.is_file() and not path.is_symlink()
        return plain and (digests is None or (bool(digests) and file_digest(path) in digests))

    def journal(self, name: str = FITS) -> Journal:
        from mflc.runtime.work.journal import Journal

        with _writing(self.path):
            if name not in self.manifest["files"]:
                self.claim([name])
                self.update(files=self.manifest["files"] | {name: None})
            lenders = (path for path in self.path.glob(f"{EARLIER}/*/{name}") if self._is_akin(path.parent))
            return Journal(self.path / name, list(lenders))

    def _is_akin(self, other: Path) -> bool:
        """Whether its jobs can have the keys of this run's, which cover the data and the code."""
        theirs, ours = (read_manifest(other) or {}).get("id", {}), self.manifest["id"]
        return all(theirs.get(part) == ours[part] for part in ("data", "code"))

    def publish(self, files: Mapping[str, bytes]) -> None:
        """Writes or replaces these files. They move with the run if it is set aside."""
        with _writing(self.path):
            self.claim(files)
            listed = self.manifest["files"]
            new = {name: [sha256(content).hexdigest()] for name, content in files.items()}
            self.update(files=listed | {name: sorted({*listed.get(name, ()), *new[name]}) for name in files})
            for name, content in files.items():
                self._write(name, content)
            self.update(files=listed | new)

    def publish_numbered(self, stem: str, texts: Mapping[str, str]) -> Path:
        """By their endings, under a number of their own unless the very same files are there. Returns the first."""

        def is_free(name: str, content: bytes) -> bool:
            path = self.path / name
            return not os.path.lexists(path) or (self.owns(name) and path.read_bytes() == content)

        names = ({f"{stem}-{n}{end}": text.encode() for end, text in texts.items()} for n in count(1))
        files = next(files for files in names if all(is_free(*item) for item in files.items()))
        self.publish(files)
        return self.path / next(iter(files))

    def update(self, **fields: object) -> None:
        self.manifest |= fields
        with _writing(self.path):
            self._write(MANIFEST, to_json(self.manifest).encode())

    def _write(self, name: str, content: bytes) -> None:
        path, draft = self.path / name, self.path / _DRAFT
        draft.unlink(missing_ok=True)
        if path.is_file() and path.read_bytes() == content:
            return
        try:
            with draft.open("xb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    def _move(self) -> None:
        """run.json goes last, so that the next run finishes a move that was cut short."""
        moving = self.manifest.pop("moving")
        aside = self.path / EARLIER / str(int(moving["to"]))
        aside.mkdir(parents=True, exist_ok=True)
        for name in filter(self.owns, self.manifest["files"]):
            (shutil.copyfile if name in moving["but"] else os.replace)(self.path / name, aside / name)
        self._follow_data(aside)
        self._write(f"{EARLIER}/{aside.name}/{MANIFEST}", to_json(self.manifest).encode())
        (self.path / MANIFEST).unlink()
        self.manifest = {}

    def _follow_data(self, aside: Path) -> None:
        """The specs have gone two folders down, and their dataset has not, unless it is one of the run's files."""
        old, files = self.manifest["data"]["path"], self.manifest["files"]
        if old in files or Path(old).is_absolute():
            return
        self.manifest["data"]["path"] = new = f"../../{old}"
        for name in (name for name in (FINAL, SPEC) if name in files and (aside / name).is_file()):
            content = (aside / name).read_bytes().replace(str(Text(old)).encode(), str(Text(new)).encode(), 1)
            self._write(f"{EARLIER}/{aside.name}/{name}", content)
            files[name] = [sha256(content).hexdigest()]


def is_intact(file: Path, manifest: Mapping[str, Any]) -> bool:
    """Whether a file that the manifest lists is still as mflc wrote it."""
    return file.is_file() and file_digest(file) in manifest["files"][file.name]


def file_digest(path: Path) -> str:
    return sha256(path.read_bytes()).hexdigest()


def path_from(folder: Path, data: Path) -> str:
    """Relative within one project, so that the two can move together."""
    folder, data = folder.resolve(), data.parent.resolve() / data.name  # a link's own name gives format and .datainfo
    together = folder.parts[:2] == data.parts[:2]
    return (Path(os.path.relpath(data, folder)) if together else data).as_posix()
