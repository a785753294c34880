"""The `npusim` command. Each subcommand is a module with a click `command`, imported only when it runs."""

from npusim.cli.dispatch import main

__all__ = ["main"]
