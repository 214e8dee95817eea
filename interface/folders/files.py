"""Writes specs and exports among a user's files, without putting what is there at risk."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from mflc.grammar.arguments import refuse


def create(path: Path, text: str) -> None:
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        refuse("output", f"{path} exists, and is left as it is", None, "choose another name with --out")
    except OSError as error:
        refuse("output", f"cannot write {path}: {error.strerror}", None)


def rewrite(path: Path, text: str) -> None:
    """By an atomic rename. A link stays a link, and the file keeps its permissions and its line ends."""
    target = path.resolve()
    if not (target.is_file() and os.access(target, os.W_OK)):
        refuse("output", f"cannot write {path}: it is read-only, or not a regular file", None)
    draft = target.with_name(f".mflc-{os.urandom(8).hex()}")
    try:
        draft.touch(0o600, exist_ok=False)
        draft.write_text(text, encoding="utf-8", newline="\r\n" if b"\r\n" in target.read_bytes() else "\n")
        shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        refuse("output", f"cannot write {path}: {error.strerror}", None)
    finally:
        draft.unlink(missing_ok=True)


def store(files: Mapping[str, str | bytes], out: str | os.PathLike[str] | None) -> Path | None:
    """Writes nothing if any name is taken by a file with other contents."""
    if out is None:
        return None
    folder = Path(out)
    contents = {folder / name: x.encode() if isinstance(x, str) else x for name, x in files.items()}
    made: list[Path] = []
    try:
        taken = [path for path in contents if os.path.lexists(path)]
        for path in taken:
            if not path.is_file() or path.read_bytes() != contents[path]:
                refuse("output", f"{path} exists, and mflc replaces no file", None, "move it, or choose another place")
        folder.mkdir(parents=True, exist_ok=True)
        for path in contents.keys() - taken:
            with path.open("xb") as file:
                made.append(path)
                file.write(contents[path])
    except OSError as error:
        for path in made:
            path.unlink()
        refuse("output", f"cannot write to {folder}: {error.strerror}", None)
    return folder
