"""The `octavo` command. Commands import PyTorch only once they run, so `--help` answers quickly."""

from octavo.cli.app import main

__all__ = ["main"]
