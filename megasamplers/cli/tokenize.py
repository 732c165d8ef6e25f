"""`megasamplers tokenize`: from files of text to a folder of token files."""

from __future__ import annotations

import argparse
import os

from megasamplers._values import whole
from megasamplers.cli._arguments import Parser
from megasamplers.cli._output import printable
from megasamplers.tokenizing.job import tokenize

_DESCRIPTION = """\
Turns each file of text into a .bin/.idx pair, so that the output folder is a source for a corpus. It reads JSON Lines
and plain text, either of which may be compressed, and Parquet. You can kill it at any time. Run again, it does only
the inputs that are new."""
_EXAMPLES = """\
examples:
  megasamplers tokenize text --tokenizer openai-community/gpt2 --output data/web
  megasamplers tokenize "code/*.parquet" --text-key content --tokenizer openai-community/gpt2 --output data/code
"""


def main(arguments: list[str]) -> int:
    parser = Parser(
        prog="megasamplers tokenize",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="a file, a folder with all below it, a pattern or a URL")
    add("--tokenizer", required=True, metavar="NAME", help="a tokenizer.json, its folder, or a model on the Hub")
    add("--output", required=True, metavar="FOLDER", help="where the pairs go")
    add("--text-key", default="text", metavar="KEY", help="the key or column that holds the text (default: text)")
    add("--eod-token", metavar="T", help="the token or id that ends each document (default: the tokenizer's eos_token)")
    add("--workers", default=cores, metavar="N", help="processes (default: one for each core)")
    given = parser.parse_intermixed_args(arguments)
    workers = whole("--workers", given.workers, 1, 1024)
    tokenize(given.inputs, given.tokenizer, given.output, given.text_key, given.eod_token, workers, _say)
    return 0


def _say(line: str) -> None:
    print(printable(line), flush=True)
