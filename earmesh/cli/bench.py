"""`earmesh bench`: every module of `earmesh_bench` that has a command."""

import pkgutil
from importlib import import_module

import click

import earmesh_bench


class Benchmarks(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [module.name for module in pkgutil.iter_modules(earmesh_bench.__path__)]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        return getattr(import_module(f"earmesh_bench.{cmd_name}"), "command", None)


command = Benchmarks("bench", help="Measure accuracy and speed beside the peers.")
