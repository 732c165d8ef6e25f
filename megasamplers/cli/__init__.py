"""The `megasamplers` command. Each subcommand is a module here with `main(arguments) -> int`."""

from __future__ import annotations

import argparse
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence

import megasamplers
from megasamplers import kernels
from megasamplers._values import choice
from megasamplers.errors import SamplerConfigError

_COMMANDS = {
    "rehearse": "train, kill and resume a small model on other ranks, and compare with an unbroken run",
    "plan": "summarise a run: steps, epochs, batch sizes, sources, memory and layouts that work",
    "show": "list the samples of one step, by rank and micro-batch",
    "locate": "find the steps and ranks that see a sample",
    "check-resume": "count what a resume on another layout would repeat and miss, and say how to avoid it",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A source's name or a path may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = argparse.ArgumentParser(
        prog="megasamplers",
        usage="megasamplers [--version] COMMAND [ARGUMENT ...]",
        description="commands:\n" + "\n".join(f"  {name:<14}{text}" for name, text in _COMMANDS.items()),
        epilog="Each command has its own --help.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    kernel = "C accelerator" if kernels.native else "pure Python twin"
    parser.add_argument("--version", action="version", version=f"megasamplers {megasamplers.__version__} ({kernel})")
    if not arguments or arguments[0].startswith("-"):
        parser.parse_args(arguments[:1])
        parser.print_help(sys.stderr)
        return 2
    try:
        module = choice("command", arguments[0], [name.replace("-", "_") for name in _COMMANDS])
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            return importlib.import_module(f"{__name__}.{module}").main(arguments[1:])
    except SamplerConfigError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except MemoryError as error:
        print(f"error: There is not enough memory. {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As under `| head`. Python would complain once more when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
