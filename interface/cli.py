"""The command line: the group of all commands."""

import io
import sys

import click

from mflc.commands import analyses, design, evaluation, export, fitting, report, specs

_COMMANDS = (
    *(specs.check, specs.expand, specs.fmt, specs.init, specs.lsp),
    *(fitting.predict, fitting.fit, fitting.run, fitting.finalists),
    *(evaluation.simulate, evaluation.diagnose, design.design, report.report),
    *(analyses.bootstrap, analyses.influence, analyses.stability, analyses.identify),
    *(export.show, export.compile, export.export),
)


@click.group(commands=_COMMANDS, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="mflc")
def main() -> None:
    """Compile a Model Feature Language spec, fit its models and pick the best."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
