"""LLVM IR to machine code for this CPU, kept in the user's cache folder and loaded into this process."""

import hashlib
import json
import os
import tempfile
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import platformdirs


@dataclass(frozen=True)
class Code:
    machine_code: bytes
    entries: tuple[str, ...]
    facts: Mapping[str, Any]  # whatever the caller needs to know without building it again


@dataclass(frozen=True)
class Library:
    addresses: Mapping[str, int]
    facts: Mapping[str, Any]
    engine: object  # owns the executable memory


_loaded: dict[str, Library] = {}
_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)


def cache_folder() -> Path:
    return Path(os.environ.get("MFLC_CACHE_DIR") or platformdirs.user_cache_dir("mflc"))


def fingerprint(*sources: Path, packages: tuple[str, ...]) -> str:
    """Changes with the code that generates machine code, with the libraries that it uses and with the CPU."""
    parts = [path.read_text(encoding="utf-8") for path in sources] + [version(name) for name in ("llvmlite", *packages)]
    return _digest("\0".join([*parts, *_host()]).encode())


def has_wide_vectors() -> bool:
    """Whether this CPU's registers hold eight doubles."""
    return "+avx512f" in _host()[2].split(",")


def compile_ir(ir: str, entries: tuple[str, ...], facts: Mapping[str, Any]) -> Code:
    machine = _target_machine()
    module = llvm.parse_assembly(ir, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for item in (*module.functions, *module.global_variables):
        if not item.is_declaration and item.name not in entries:
            item.linkage = "internal"
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # Loops here are either short or on vectors already.
    options.loop_vectorization = options.loop_unrolling = options.loop_interleaving = False
    options.slp_vectorization = True
    builder = llvm.create_pass_builder(machine, options)
    builder.getModulePassManager().run(module, builder)
    return Code(machine.emit_object(module), entries, facts)


def is_cached(key: str) -> bool:
    return key in _loaded or _read(key) is not None


def load(key: str, build: Callable[[], Code]) -> Library:
    """The code that `key` describes, from memory, from disk or built now."""
    with _locks[key]:
        if key not in _loaded:
            code = _read(key)
            if code is None:
                code = build()
                _write(key, code)
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
            engine.add_object_file(llvm.ObjectFileRef.from_data(code.machine_code))
            engine.finalize_object()
            _loaded[key] = Library(
                {name: engine.get_function_address(name) for name in code.entries}, code.facts, engine
            )
        return _loaded[key]


def cached_text(key: str, build: Callable[[], str]) -> str:
    """A text that is slow to make, kept beside the machine code and sealed in the same way."""
    if (code := _read(key)) is None:
        _write(key, code := Code(build().encode(), (), {}))
    return code.machine_code.decode()


def encode(code: Code) -> bytes:
    return json.dumps([code.entries, code.facts]).encode() + b"\n" + code.machine_code


def decode(body: bytes) -> Code:
    header, machine_code = body.split(b"\n", 1)
    entries, facts = json.loads(header)
    return Code(machine_code, tuple(entries), facts)


def _read(key: str) -> Code | None:
    try:
        seal, _, body = _path(key).read_bytes().partition(b"\n")
    except OSError:
        return None
    # The seal covers the key too, so that neither a damaged entry nor another model's is ever run.
    return decode(body) if seal == _digest(key.encode() + body).encode() else None


def _write(key: str, code: Code) -> None:
    body, path = encode(code), _path(key)
    with suppress(OSError):  # a cache that cannot be written costs only time
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(_digest(key.encode() + body).encode() + b"\n" + body)
            draft.replace(path)


def _path(key: str) -> Path:
    return cache_folder() / f"{_digest(key.encode())[:32]}.kernel"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


@cache
def _host() -> tuple[str, str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def _target_machine() -> Any:
    triple, cpu, features = _host()
    return llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, features=features, opt=2, jit=True)
