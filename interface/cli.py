"""The command line: the group of all commands."""

import gc
import io
import os
import sys
from typing import Any

import click

from mflc.commands import analyses, design, evaluation, export, fitting, report, specs

_HELP = {"help_option_names": ["-h", "--help"], "max_content_width": 110}
_COMMANDS = (
    *(specs.check, specs.expand, specs.fmt, specs.init, specs.lsp),
    *(fitting.predict, fitting.fit, fitting.run, fitting.finalists),
    *(evaluation.simulate, evaluation.diagnose, design.design, report.report),
    *(analyses.bootstrap, analyses.influence, analyses.stability, analyses.identify),
    *(export.show, export.compile, export.export),
)


class _Program(click.Group):
    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """As the process's own program, which ends when this returns."""
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the workers use the cores, and BLAS's threads only spin
        gc.set_threshold(50_000)  # most new objects are modules and results, which stay
        try:
            return super().__call__(*arguments, **options)
        finally:
            gc.freeze()  # or the interpreter spends 0.1 s on collecting what the system frees anyway


@click.group(cls=_Program, commands=_COMMANDS, context_settings=_HELP)
@click.version_option(package_name="mflc")
def main() -> None:
    """Compile a Model Feature Language spec, fit its models and pick the best."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
