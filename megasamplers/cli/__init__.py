"""The `megasamplers` command. Each subcommand is a module here with `main(arguments) -> int`."""

from __future__ import annotations

import argparse
import errno
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from typing import TextIO

import megasamplers
from megasamplers import kernels
from megasamplers._values import choice
from megasamplers.errors import SamplerConfigError

_COMMANDS = {
    "tokenize": "turn files of text into a folder of token files",
    "rehearse": "train, kill and resume a small model on other ranks, and compare with an unbroken run",
    "megatron": "run a training script of Megatron-LM or Bridge, unchanged, with its data through megasamplers",
    "torchtitan": "run torchtitan's trainer, unchanged, on a corpus",
    "plan": "summarise a run: steps, epochs, batch sizes, sources, memory and layouts that work",
    "show": "list the samples of one step, by rank and micro-batch",
    "locate": "find the steps and ranks that see a sample",
    "check-resume": "count what a resume on another layout would repeat and miss, and say how to avoid it",
}


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    if arguments[:1] in (["megatron"], ["torchtitan"]):  # A trainer keeps Python's streams, warnings and tracebacks.
        return importlib.import_module(f"{__name__}.{arguments[0]}").main(arguments[1:])
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A source's name or a path may not fit the terminal's encoding. And argparse hides an error from its own
        # write, so text has to wait for the flush below even under PYTHONUNBUFFERED.
        sys.stdout.reconfigure(errors="backslashreplace", write_through=False)
    try:
        try:
            return _command(arguments)
        finally:
            print(end="", flush=True)
    except SamplerConfigError as error:
        return _fail(str(error))
    except MemoryError as error:
        return _fail(f"There is not enough memory. {error}")
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As under `| head`.
        _discard(sys.stdout)
        return 141
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        _discard(sys.stdout)
        return _fail(f"Can't write {error.filename or 'the output'}: {error.strerror}.")


def _fail(message: str) -> int:
    try:
        print(f"error: {message}", file=sys.stderr)
    except OSError:
        _discard(sys.stderr)
    return 2


def _discard(stream: TextIO) -> None:
    """Python would try the stream once more at exit, complain, and change the exit code."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _command(arguments: list[str]) -> int:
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
    module = choice("command", arguments[0], [name.replace("-", "_") for name in _COMMANDS])
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
        return importlib.import_module(f"{__name__}.{module}").main(arguments[1:])
