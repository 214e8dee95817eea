"""What a run or a fit was asked, in a form that needs no file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mflc.compiler.reading.spec import parse_spec
from mflc.compiler.space import Space
from mflc.grammar.sources import Source, read_source
from mflc.inputs.loading import Request, check_spec, with_columns
from mflc.runtime.data.study import Study


@dataclass(frozen=True)
class Inputs:
    command: str  # run or fit
    spec: str  # its statements, with those of included files in place and without DATA
    start: str | None  # likewise
    options: Mapping[str, Any]  # those that can change the result
    sources: Mapping[str, str]  # each file as it was written

    @classmethod
    def of(cls, command: str, spec: Source, start: Source | None, **options: Any) -> Inputs:
        sources: dict[str, str] = {}

        def statements(source: Source) -> str:
            parsed = parse_spec(source)
            sources[source.name + " (start)" * (source.name in sources)] = source.text
            sources.update((name, read_source(Path(name)).text) for name in parsed.includes)
            return "".join(f"{clause.statement}\n" for clause in parsed.clauses if clause.keyword != "DATA")

        return cls(command, statements(spec), statements(start) if start else None, options, sources)

    @classmethod
    def of_run(cls, request: Request, space: Space) -> Inputs:
        options = {"route": space.route, "algorithm": space.algorithm, "strategy": request.strategy}
        return cls.of("run", request.spec, request.start, **options)

    def space(self, study: Study) -> Space:
        route, algorithm, strategy = map(self.options.get, ("route", "algorithm", "strategy"))
        start = None if self.start is None else Source(self.start)
        request = Request(Source(self.spec), None, route, algorithm, strategy, start)
        checked = check_spec(parse_spec(request.spec), request, fitting=True)
        checked.warnings()
        return with_columns(checked.space, study, [])
