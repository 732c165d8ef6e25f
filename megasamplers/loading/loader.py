"""A DataLoader whose position is what it has delivered."""

from __future__ import annotations

import hashlib
import itertools
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader

from megasamplers import _adapters
from megasamplers._values import optional_whole, shown
from megasamplers.datasets.identity import check_epochs_are_kept, introduce
from megasamplers.datasets.protocols import Indexed, knows_epochs
from megasamplers.errors import NoTokensError, SamplerConfigError
from megasamplers.loading import assembler
from megasamplers.loading.fetching import Feed, Fetched, Fetcher, Requests, start_worker
from megasamplers.loading.global_batch import GlobalBatch
from megasamplers.loading.options import options_of, without_neutral
from megasamplers.loading.requests import Request
from megasamplers.megatron_data.calculator import checked_steps
from megasamplers.rows.formats import collate_packed
from megasamplers.sampling.plan import Pass, Plan, Start
from megasamplers.sampling.sampler import Sampler, cursor_of


class ResumableLoader(DataLoader[Any]):
    """A DataLoader over one of this package's samplers that resumes exactly, with any number of workers.

    The sampler moves only when a batch is delivered, however far the workers have read ahead, so the loader and its
    sampler have one position and one state. Padding rows are real samples with no loss; `is_padding`
    marks them, as a key of dict batches and as an attribute that describes the latest batch.

    Args:
        dataset: Anything that can be indexed. If it has `get_in_epoch(index, epoch)`, that is used.
        batch_sampler: One of this package's samplers.
        **dataloader_kwargs: DataLoader's options, apart from those that choose the samples or their order.

    Raises:
        SamplerConfigError: For another kind of sampler, a dataset that is shorter than the sampler says, or a last
            batch that would leave a rank empty.

    >>> sampler = PretrainingSampler(SequentialOrder(6), micro_batch_size=2)
    >>> loader = ResumableLoader("abcdef", sampler)
    >>> next(iter(loader)), loader.state_dict()["consumed_samples"]
    (['a', 'b'], 2)
    """

    dataset: Any
    batch_sampler: Any
    check_calculator = True
    """Whether `global_batches()` raises if a live Megatron micro-batch calculator has other sizes."""

    def __init__(self, dataset: Indexed, batch_sampler: Sampler, **dataloader_kwargs: Any) -> None:
        # Lightning's `predict` builds a loader again, around a wrapper of its sampler.
        batch_sampler = getattr(batch_sampler, "_batch_sampler", batch_sampler)
        if not isinstance(batch_sampler, Sampler):
            raise SamplerConfigError(
                f"batch_sampler={shown(batch_sampler)} is not a megasamplers sampler, so its position is unknown."
            )
        options = without_neutral(dataloader_kwargs)
        if knows_epochs(dataset) and options.get("collate_fn") is None:
            options["collate_fn"] = getattr(dataset, "collate_fn", None)
        try:
            super().__init__(dataset, batch_sampler=batch_sampler, **options)  # type: ignore[arg-type]
        except ValueError as error:
            raise SamplerConfigError(f"The DataLoader options don't work: {error}") from None
        if "batch_sampler" in vars(self).get("__pl_saved_arg_names", ()):  # It would then give that argument twice.
            del vars(self)["__pl_saved_args"]
        _check_length(dataset, batch_sampler.total_samples)
        check_epochs_are_kept(dataset)
        introduce(batch_sampler, dataset)
        cursor = cursor_of(batch_sampler, planned=False)
        if cursor.plan:
            self._check_plan(cursor.plan, cursor.count)
        if cursor.start is Start.UNFINISHED_PASS:  # That is for plain loaders, whose workers run the sampler ahead.
            cursor.start = Start.LAST_STEP
        self.is_padding: list[bool] = []
        self.read_ahead_by = self.unsavable_in_a_pass = ""  # What reads it ahead of training says so here.
        self._inner: DataLoader[Fetched] | None = None
        self._workers_version = None

    @property
    def consumed_samples(self) -> int:
        """The samples that all ranks together have been given. Writing it seeks."""
        return self.batch_sampler.consumed_samples

    @consumed_samples.setter
    def consumed_samples(self, count: int) -> None:
        self.batch_sampler.consumed_samples = count

    @property
    def consumed_tokens(self) -> int:
        """For a corpus, the tokens that all ranks together have been given. A packed row counts as full."""
        return self._corpus_sampler("consumed_tokens").consumed_tokens

    def progress(self) -> dict[str, Any]:
        """For each source of a corpus, the `tokens` that have been trained on, and the `epochs` that it has given.

        Skipped rows count in the epochs, and not in the tokens. Batches that a trainer reads and then drops, as
        under Megatron's `--iterations-to-skip`, count in both. Every rank has the answer by itself.

        >>> corpus = Corpus({"web": ["w"] * 4}, weights={"web": 1})
        >>> loader = build_dataloader(corpus, {"name": "corpus", "micro_batch_size": 2, "seq_length": 10})
        >>> next(iter(loader)), loader.progress()
        (['w', 'w'], {'web': {'tokens': 20, 'epochs': 0.5}})
        """
        return self._corpus_sampler("progress").progress()

    def _corpus_sampler(self, wanted: str) -> Any:
        if not hasattr(type(self.batch_sampler), "reweight"):
            raise NoTokensError(f"{wanted} needs a loader over the training part of a corpus, with name: corpus.")
        return self.batch_sampler

    def state_dict(self) -> dict[str, Any]:
        """The sampler's state at the last complete step that was delivered."""
        cursor = cursor_of(self.batch_sampler)
        if self.unsavable_in_a_pass and cursor.running and not cursor.from_zero:
            raise SamplerConfigError(self.unsavable_in_a_pass)
        return _adapters.tell("loader_saved", self, self.batch_sampler.state_dict())

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Goes on from `state`, on any number of ranks, or raises and changes nothing.

        Args:
            state: What `state_dict()` gave.
            strict: With False, a state that doesn't fit gives its position, and the log says what may repeat.

        Raises:
            StateMismatchError: If it is damaged, too new, or from another order, seed or dataset.
        """
        self.batch_sampler.load_state_dict(state, strict)

    def __len__(self) -> int:
        _adapters.tell("loader_measured", self)
        return len(self.batch_sampler)

    def __iter__(self) -> Generator[Any, None, None]:  # type: ignore[override]
        cursor = cursor_of(self.batch_sampler)
        this = cursor.next_pass()
        self._check_plan(cursor.plan, this.start)
        yield from cursor.walk(lambda: (this, self._fetch(this)))

    def global_batches(self, steps: int | None = None, epochs: float | None = None) -> Iterator[GlobalBatch]:
        """One GlobalBatch for each step. A step counts as consumed once it has been yielded.

        Args:
            steps: End after this step of the whole run, however many restarts it has had.
            epochs: End after `total_steps(epochs)`. With both, the earlier end holds, and with neither there is none.

        >>> loader = build_dataloader(range(22), {"name": "shuffled", "micro_batch_size": 8}, consumed_samples=24)
        >>> [batch.step for batch in loader.global_batches(epochs=3)]
        [4, 5, 6, 7, 8]
        """
        steps = optional_whole("steps", steps)
        assembler.check_no_rank_starves(cursor_of(self.batch_sampler).plan, self.consumed_samples, micro_batches=True)
        if epochs is not None:
            self.total_steps(epochs)  # So that bad input is refused here, and not at the first step.
        return assembler.ending(self, checked_steps(self, assembler.global_batches(self)), steps, epochs)

    def total_steps(self, epochs: float) -> int:
        """The steps that are complete after that many epochs, counted from the run's start wherever the loader is.

        Use it for a learning-rate schedule. `len(loader)` won't do: that is what is left of the present epoch.
        """
        return cursor_of(self.batch_sampler).plan.steps_in_epochs(epochs)

    def reweight(self, weights: Mapping[str, float], at_step: int | None = None) -> None:
        """Changes a corpus's mix until the next change. Each source goes on where it is, and state keeps the change.

        Every rank must call it alike. A running loop goes on. Batches that workers have already read under the old
        weights are read again, so a change that is far enough ahead costs nothing.

        Args:
            weights: By name or label. A source that is left out has weight 0.
            at_step: The first step with these weights. By default, the next to begin.

        Raises:
            SamplerConfigError: For an unknown source, a step that has passed, or another sampler than `corpus`.

        >>> loader = build_dataloader(Corpus({"web": ["w"], "code": ["c"]}), {"name": "corpus", "micro_batch_size": 2})
        >>> loader.reweight({"code": 1}, at_step=2)
        >>> [sorted(next(step)) for step in loader.global_batches(steps=2)]
        [['c', 'w'], ['c', 'c']]
        """
        sampler = self._corpus_sampler("reweight")
        if self.read_ahead_by:
            raise SamplerConfigError(f"{self.read_ahead_by} reads this loader ahead of training. Use the key changes.")
        sampler.reweight(weights, at_step)

    def stop_workers(self) -> None:
        """Lets persistent workers go once no pass needs them. The next pass starts new ones."""
        self._inner = None

    def _check_plan(self, plan: Plan, start: int) -> None:
        assembler.check_no_rank_starves(plan, start)
        if self.collate_fn is collate_packed and plan.layout.whole_steps and self.batch_sampler.micro_batch_size:
            raise SamplerConfigError(
                f"A {type(self.batch_sampler).__name__} has a whole step collated at once, and packed rows can't be "
                "parted again.\nUse a sampler that yields micro-batches, such as name: shuffled."
            )

    def _fetch(self, this: Pass) -> Iterator[tuple[int, Any]]:
        wanted, count = Requests(self.batch_sampler, this, self.dataset), this.start
        if (version := cursor_of(self.batch_sampler).dataset_version) != self._workers_version:
            self._inner, self._workers_version = None, version
        try:
            while True:
                attempt = wanted.attempt
                for fetched in _on_cpu(lambda: self._answers(wanted, this)):
                    if wanted.still_wanted(fetched):
                        self.is_padding, count = fetched.padding, fetched.count
                        yield count, fetched.batch
                if count == this.stop or attempt == wanted.attempt:
                    return
                wanted.ask_again()  # The inner loader had already seen the end of its requests.
        except (Exception, KeyboardInterrupt):
            self.stop_workers()  # One may have died, or its answer may be half read.
            raise
        finally:
            wanted.close()

    def _answers(self, wanted: Iterator[Request], this: Pass) -> Iterator[Fetched]:
        if not (self.num_workers or self.pin_memory or self.timeout):  # An inner DataLoader would only add its cost.
            return map(Fetcher(self.dataset, self.collate_fn, None).__getitem__, wanted)
        if self._inner is not None and self.persistent_workers:
            attempt, wanted = itertools.tee(wanted)  # So that an attempt that fails takes no requests with it.
            try:
                return self._start(self._inner, attempt, this)
            except SamplerConfigError:  # From reading ahead.
                raise
            except RuntimeError:  # The workers have gone since the last pass, as on Ctrl-C.
                pass
        return self._start(self._new_inner(), wanted, this)

    def _start(self, inner: DataLoader[Fetched], wanted: Iterator[Request], this: Pass) -> Iterator[Fetched]:
        inner.sampler.requests = wanted  # type: ignore[attr-defined]
        # torch draws the workers' seeds from the global RNG unless it is given a generator. Other text here would
        # change the augmentations of runs in progress.
        span = f"Span(start={this.start}, stop={None if cursor_of(self.batch_sampler).endless else this.stop})"
        entropy = hashlib.sha256(f"({torch.initial_seed()}, {self.batch_sampler.data_parallel_rank}, {span})".encode())
        inner.generator = self.generator or torch.Generator().manual_seed(int(entropy.hexdigest()[:15], 16))
        self._inner = inner
        return iter(inner)

    def _new_inner(self) -> DataLoader[Fetched]:
        fetcher = Fetcher(self.dataset, self.collate_fn, self.worker_init_fn)
        options = options_of(self, "collate_fn", "worker_init_fn", "generator")
        return DataLoader(fetcher, batch_size=None, sampler=Feed(), worker_init_fn=start_worker, **options)

    def __repr__(self) -> str:
        parts = f"{type(self.dataset).__name__}, {self.batch_sampler!r}, num_workers={self.num_workers}"
        return f"{type(self).__name__}({parts})"

    def __getattr__(self, name: str) -> Any:
        _adapters.tell("loader_probed", self, name)
        return super().__getattribute__(name)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_inner": None}


def _on_cpu(begin: Callable[[], Iterator[Fetched]]) -> Iterator[Fetched]:
    """Under another default device, torch would make its seeds and batches there, also in forked workers."""
    if torch.get_default_device().type == "cpu":
        yield from begin()
        return
    with torch.device("cpu"):
        answers = begin()
    while True:
        with torch.device("cpu"):
            fetched = next(answers, None)
        if fetched is None:
            return
        yield fetched


def _check_length(dataset: Any, total_samples: int) -> None:
    try:
        length = len(dataset) if isinstance(dataset, Sized) else total_samples
    except TypeError:  # How an endless dataset says that it has no length.
        return
    if length < total_samples:
        raise SamplerConfigError(
            f"The dataset has {length} samples, but the sampler has total_samples={total_samples}. "
            "Build the sampler with len(dataset)."
        )
    if length > total_samples:
        warnings.warn(f"The dataset has {length} samples, but the sampler uses only {total_samples}.", stacklevel=3)
