"""The arguments that name a run, and its length."""

from __future__ import annotations

import argparse
from typing import NoReturn

from megasamplers.errors import SamplerConfigError

_INPUT_HELP = """\
FILE is a sampler's config (YAML or JSON; flat, or under `sampler:`), or saved state (JSON, a torch or Lightning
checkpoint, or a folder of Megatron, Hugging Face's Trainer or torch.distributed.checkpoint). KEY=VALUE pairs override
it, or stand in for it. A config needs total_samples, data_path or sources, and data_parallel_size if that isn't 1.
Overrides on saved state apply from its position on, as at a restart."""


def parser_for(command: str, description: str, examples: str) -> argparse.ArgumentParser:
    parser = Parser(
        prog=f"megasamplers {command}",
        description=f"{description}\n\n{_INPUT_HELP}",
        epilog=f"examples:\n{examples}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("inputs", nargs="*", metavar="FILE | KEY=VALUE", help="the run, as described above")
    parser.add_argument("--state", metavar="FILE", help="saved state to load into the config, as a restart would")
    parser.add_argument("--key", help="which state to use, if the checkpoint holds several")
    parser.add_argument("--json", action="store_true", help="print JSON")
    return parser


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SamplerConfigError(f"{message}. See {self.prog} --help.")


def add_horizon(parser: argparse.ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    group.add_argument("--steps", metavar="N", help="the run's length (default: the config's, or this epoch)")
    group.add_argument("--epochs", metavar="N", help="the same in epochs")
    group.add_argument("--samples", metavar="N", help="the same in samples")
