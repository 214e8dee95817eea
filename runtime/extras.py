"""The libraries that come with mflc's extras."""

from importlib import import_module
from importlib.metadata import requires
from types import ModuleType

from mflc.grammar.arguments import refuse


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """The command names the extra's own requirements, so that it works wherever mflc was installed from."""
    try:
        return import_module(module)
    except ImportError:
        listed = (requirement.partition(";") for requirement in requires("mflc") or ())
        packages = " ".join(f'"{package}"' for package, _, marker in listed if f'"{extra}"' in marker)
        refuse("missing-extra", f"{purpose} needs mflc's extra {extra}", None, f"run: python -m pip install {packages}")
