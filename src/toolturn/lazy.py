"""A package whose names are imported when first used."""

import sys
from importlib import import_module
from typing import Any


def export(package: str, homes: dict[str, str]) -> None:
    """`homes` has each module's names, between spaces. The package imports the same ones for type checkers."""
    module = sys.modules[package]
    home_of = {name: home for home, names in homes.items() for name in names.split()}

    def __getattr__(name: str) -> Any:
        if name not in home_of:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return vars(module).setdefault(name, getattr(import_module(f".{home_of[name]}", package), name))

    vars(module).update(__getattr__=__getattr__, __dir__=lambda: list(home_of))
