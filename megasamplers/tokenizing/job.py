"""One run of `megasamplers tokenize`."""

from __future__ import annotations

import itertools
import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

from megasamplers._urls import is_url
from megasamplers.documents.writing import Documents, locked, write_pair
from megasamplers.errors import SamplerConfigError
from megasamplers.tokenizing.encoding import DisagreementError, Encoder
from megasamplers.tokenizing.inputs import Input, find_inputs
from megasamplers.tokenizing.output import HIDDEN, CopyError, Output
from megasamplers.tokenizing.reading import Reader
from megasamplers.tokenizing.tokenizer import end_of_document, load_tokenizer
from megasamplers.tokenizing.workers import Encoded, Workers

Say = Callable[[str], None]
_PROGRESS_SECONDS = 5
_USUAL_ROW, _FEW_PAIRS = 2048, 10  # A few small pairs are a trial, or are sources of their own.


def tokenize(typed: list[str], name: str, folder: str, key: str, eod_token: str | None, count: int, say: Say) -> None:
    if is_url(folder) or not folder:
        raise SamplerConfigError("--output must be a local folder. Copy it to a bucket afterwards.")
    # The workers are what is parallel, and threads don't survive a fork.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    tokenizer = load_tokenizer(name)
    eod, origin = end_of_document(name, tokenizer, eod_token)
    say(f"Each document ends with {tokenizer.id_to_token(eod)!r}, id {eod}, from {origin}.")
    encoder, path = Encoder(tokenizer, eod), Path(os.path.expanduser(folder))
    fast = encoder.try_gigatoken()
    if not fast:
        say("gigatoken is missing or doesn't take this tokenizer, so the slower tokenizers library does the work.")
    with Workers(encoder, key, count) as workers:  # First, so that they inherit no lock and no connection.
        inputs = {input.place: input for each in typed for input in find_inputs(each, folder, say)}
        with locked(path / HIDDEN / "lock", folder):
            output = Output(path, encoder, key)
            new = output.sort_out(list(inputs.values()), say)
            say(f"{len(new):,} of {len(inputs):,} inputs are new.")
            left = deque((input, Reader(input, key)) for input in new)
            while left:
                results = workers.encode([reader for _, reader in left], fast)
                try:
                    while left:
                        _write(*left[0], iter(results.__next__, None), output, encoder, say)
                        left.popleft()
                except DisagreementError:
                    say(f"gigatoken differs from tokenizers on {left[0][0].label}, which is begun again without it.")
                    fast, left = False, deque((input, Reader(input, key)) for input, _ in left)
    sizes = [size // encoder.dtype.itemsize for size in output.sizes()]
    if len(sizes) > _FEW_PAIRS and (share := sum(size % _USUAL_ROW for size in sizes) / sum(sizes)) > 0.01:
        say(
            f"{folder} has {len(sizes):,} pairs, and a row never spans two. Rows of {_USUAL_ROW:,} tokens would leave "
            f"out {share:.0%} of it in each epoch."
        )
        say('Before you train on such rows, merge the pairs, as "Many short files" in docs/tokenize.md shows.')


def _write(
    input: Input, reader: Reader, results: Iterator[Encoded], output: Output, encoder: Encoder, say: Say
) -> None:
    documents = tokens = 0

    def batches() -> Iterator[Documents]:
        nonlocal documents, tokens
        said = time.monotonic()
        for batch, share in results:
            documents, tokens = documents + len(batch.lengths), tokens + len(batch.tokens)
            if time.monotonic() - said > _PROGRESS_SECONDS:
                said = time.monotonic()
                say(f"{input.label}: {f'{share:.0%}, ' if share else ''}{tokens:,} tokens so far")
            if batch.lengths:
                yield batch
        if documents:
            output.check_new(input, reader.digests)
            output.record(input, reader.digests)

    rest, prefix = batches(), str(output.folder / input.name)
    if first := next(rest, None):
        try:
            write_pair(prefix, itertools.chain([first], rest), encoder.dtype)
        except CopyError as copy:
            return say(str(copy))
        say(f"Wrote {prefix}.bin and .idx: {documents:,} document{'s' * (documents != 1)}, {tokens:,} tokens")
    else:
        say(f"Passing over {input.label}, which is empty.")
