"""A file of finished jobs, one a line. It only grows, and a line counts if its checksum holds, so each is atomic."""

import json
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from zlib import crc32

from mflc.grammar.arguments import refuse
from mflc.runtime.storage import Record

_START = len('["01234567", ')


def entries(path: Path) -> Iterator[Record]:
    """Each with its `key`, `job` and `result`, in the order in which they finished."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            if (line := line.rstrip()) == _sealed(body := line[_START:-1]) and body:
                yield json.loads(body)


def _sealed(body: bytes) -> bytes:
    return b'["%08x", %s]' % (crc32(body), body)


class Journal:
    """Only the holder of the folder's lock may have one. `lenders` are earlier ones with like jobs."""

    def __init__(self, path: Path, lenders: Sequence[Path] = ()) -> None:
        self.path, self._lock = path, threading.Lock()
        self.results: dict[str, Record] = {e["key"]: e["result"] for e in entries(path)}  # as found at the start
        self.lent: dict[str, Record] = {e["key"]: e["result"] for lender in lenders for e in entries(lender)}
        self.keys = set(self.results)

    def add(self, key: str, job: Record, result: Record) -> None:
        line = _sealed(json.dumps({"key": key, "job": job, "result": result}, allow_nan=False).encode()) + b"\n"
        with self._lock:
            if key in self.keys:
                return
            try:
                with self.path.open("a+b") as file:
                    file.seek(max(file.tell() - 1, 0))
                    torn = file.read(1) not in (b"", b"\n")  # by a kill or a full disk
                    file.write(b"\n" * torn + line)
            except OSError as error:
                hint = "the fits so far are kept, and the same command goes on from them"
                refuse("output", f"cannot write to {self.path}: {error.strerror}", None, hint)
            self.keys.add(key)
