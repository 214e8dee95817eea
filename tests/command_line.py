"""Runs a command in this process."""

import json

import pytest
from click.testing import CliRunner

from mflc.cli import main


def command(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)
