"""The one rank's side of dispatch: reads a loader a round ahead, and knows the way back to any round's end."""

from __future__ import annotations

import copy
import itertools
import pickle
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from megasamplers.dispatch.shuffles import Saved, Shuffle
from megasamplers.errors import SamplerConfigError, StateMismatchError
from megasamplers.loading.batches import count_rows, recognised
from megasamplers.loading.loader import ResumableLoader
from megasamplers.sampling.plan import Start
from megasamplers.sampling.sampler import Sampler, cursor_of
from megasamplers.sampling.state import read_plan


class Position(NamedTuple):
    """A place in an epoch. It counts the loader's own batches, so it means the same to a group of any size."""

    batches: int = 0
    skip: int = 0  # Batches still to be discarded for `skip_batches`.
    saved: bytes | None = None  # The loader's state, pickled because a live one may change as reading goes on.
    consumed_samples: int | None = None  # Replaces that in `saved`, which then needn't be made anew for each round.
    shuffle: Saved | None = None

    def loader_state(self) -> Any:
        state = None if self.saved is None else pickle.loads(self.saved)
        return state if self.consumed_samples is None else {**state, "consumed_samples": self.consumed_samples}  # type: ignore[dict-item]


class Round(NamedTuple):
    batches: list[Any]
    end: Position


class Reader:
    """Reads `per_round` batches at a time. With `min_rows`, a last round that lacks batches or rows is dropped."""

    def __init__(self, loader: Any, per_round: int, skip: int, min_rows: int | None, keep_filler: bool) -> None:
        self._loader, self._per_round, self._min_rows = loader, per_round, min_rows
        self._resumable = isinstance(loader, ResumableLoader)
        if self._resumable:
            loader.read_ahead_by = "A DispatchLoader"
        self._stateful = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
        self._restarts = not self._stateful and (
            isinstance(loader, Sequence)
            or (isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset))
        )
        self._keep_filler = keep_filler and not self._stateful  # Resumed from its state, a loader won't show it again.
        self._rounds: Generator[tuple[Round, bool], None, None] | None = None
        self._failure: BaseException | None = None
        self._opened = False
        self._saved: tuple[Any, bool, bytes] = None, False, b""  # For this plan, with or without its last layout.
        self._length = 0
        self.filler: list[Any] = []
        self.epoch = 0
        self._shuffle = Shuffle(loader, samplers_of(loader), self._stateful)
        self._tell_epoch()
        self.start = self._here(skip=skip)  # Where reading begins when it next has to.

    @property
    def must_replay(self) -> bool:
        """Whether the next `read` begins by reading batches only to discard them."""
        return self._rounds is None and bool(self.start.skip or (self.start.batches and not self._resumable))

    def read(self) -> tuple[Round, bool]:
        """The next round, and whether it ends the pass. An empty pass is one round of no batches."""
        if self._failure is not None:
            raise SamplerConfigError(
                "The loader failed in an earlier pass, so going on could lose batches. "
                "Call load_state_dict(state_dict()) to read it again up to where it was."
            ) from self._failure
        if self._rounds is None:
            rounds = self._read_rounds()
            self._rounds = _marking_last(rounds if self._min_rows is None else self._dropping_short_end(rounds))
        found, last = next(self._rounds, (Round([], self.start), True))
        if not last:
            return found, False
        self._go_to(self._here())
        self.epoch += 1
        return Round(found.batches, self.start), True

    def stop(self, epoch: int, delivered: Position, failure: BaseException | None = None) -> None:
        """Ends a pass early. A stream may not be readable twice, so it stays open with its look-ahead."""
        self.epoch = epoch
        if self._resumable:
            self._restore(delivered)
        elif self._restarts:
            self._go_to(delivered if delivered == self.start else self._here())  # A resume that never began stands.
        else:
            self._failure = self._failure or failure

    def seek(self, epoch: int, position: Position, delivered: Position) -> None:
        """Goes to `position`, which `start` then is in this loader's terms, or raises and stays at `delivered`."""
        if (position.saved is not None) != self._stateful:
            raise StateMismatchError(
                f"The state was saved over a loader {'without' if self._stateful else 'with'} a state_dict, which a "
                f"{type(self._loader).__name__} {'has' if self._stateful else 'lacks'}. Use the kind that saved it."
            )
        if self._opened and not self._stateful and isinstance(self._loader, Iterator):
            raise StateMismatchError("The loader is an iterator that has been read from. Load into a fresh one.")
        samplers = [] if self._stateful else samplers_of(self._loader)
        starts = {cursor_of(one).start for one in samplers if isinstance(one, Sampler)} - {Start.ZERO}
        if (epoch and starts) or (self._opened and Start.LAST_STEP in starts):
            raise StateMismatchError(
                f"A plain DataLoader can't move its sampler to epoch {epoch}. Use a ResumableLoader."
            )
        if position.batches:
            self._shuffle.check(position.shuffle, is_first_pass=not (epoch or self._opened))
        if self._resumable and position.skip and not cursor_of(self._loader.batch_sampler).from_zero:
            position = self._in_todays_batches(position)
        before, self.epoch = self.epoch, epoch
        try:
            self._restore(position)
        except Exception as error:
            self.epoch = before
            if self._resumable:  # Its own failed loads change nothing.
                raise
            self._restore(delivered)
            raise StateMismatchError(f"The {type(self._loader).__name__} refused its state: {error!r}") from error

    def set_epoch(self, epoch: int, delivered: Position) -> Position:
        """Begins `epoch`, if the loader has a way to. Otherwise its stream goes on under the new number."""
        self.epoch = epoch
        if not self._restarts and not self._epoch_hooks():
            return delivered
        self._tell_epoch()
        if self._stateful:
            # torchdata reports the state of its latest iterator, and may hand out one made in the old epoch first.
            iter(self._loader)
            iter(self._loader)
        self._restore(self._here(skip=delivered.skip))
        return self.start

    def next_length(self, delivered: Position) -> int | None:
        """The rounds in a pass that began now, or None for a loader with no length."""
        total = _length_of(self._loader)
        if total is None:
            return None
        if self._rounds is None:
            left = total - self.start.skip - (0 if self._resumable else self.start.batches)
        elif self._resumable:
            left = self._length - delivered.batches
        else:
            left = total if self._restarts else total - delivered.batches
        if self._min_rows is None:
            return max(-(-left // self._per_round), 0)
        return max(left // self._per_round - self._ends_short(), 0)

    def _ends_short(self) -> bool:
        loader = self._loader
        if not isinstance(loader, DataLoader) or not loader.batch_size or loader.drop_last:
            return False
        samples = loader.dataset if isinstance(loader.dataset, IterableDataset) else loader.sampler
        return (len(samples) - 1) % loader.batch_size + 1 < (self._min_rows or 0)  # type: ignore[arg-type]

    def _read_rounds(self) -> Iterator[Round]:
        self._tell_epoch()
        if not self._stateful:
            self._shuffle.restore(self.start.shuffle)  # The pass has to be the one that saved states describe.
        self._opened, self.filler = True, []
        self._length = _length_of(self._loader) or 0
        start = self.start
        count = start.batches if self._stateful and not self._resumable else 0
        discard_to = start.skip + (0 if self._resumable else start.batches)
        batches = []
        for read in self._loader:
            count, batch = count + 1, recognised(read, getattr(self._loader, "collate_fn", None))
            if not count_rows(batch):
                continue
            if self._keep_filler and len(self.filler) < self._per_round:
                self.filler.append(copy.deepcopy(batch))  # Training may write to the original.
            if count > discard_to:
                batches.append(batch)
            if len(batches) == self._per_round:
                yield Round(batches, self._position_after(count))
                batches = []
        if count + self._per_round <= discard_to:
            raise StateMismatchError(
                f"The loader ended after {count} batches, but the state or skip_batches goes on from {discard_to}. "
                "Use the data and batch size that the run had."
            )
        if batches:
            yield Round(batches, self._position_after(count))

    def _position_after(self, count: int) -> Position:
        if not self._resumable:
            return self._here(count) if self._stateful else Position(count, shuffle=self.start.shuffle)
        cursor = cursor_of(self._loader.batch_sampler)
        if cursor.from_zero:
            return self._here()
        # Its state is the last complete step. Going back there is right if that step is made of whole rounds. If not,
        # it isn't the trainer's step, and the batches dealt or skipped since then must not come again.
        plan, start, now = cursor.plan, cursor.step_start, cursor.count
        since, in_step = (plan.count_batches(start, stop) for stop in (now, plan.steps.ceil(now)))
        if since % self._per_round or in_step % self._per_round or count - since < self.start.skip:
            return self._in_plan(count, since)
        return self._in_plan(count - since, 0)

    def _in_plan(self, batches: int, skip: int) -> Position:
        """With `skip`, the state has to say how large those batches were."""
        cursor = cursor_of(self._loader.batch_sampler)
        start = cursor.step_start
        has_layout = bool(skip) or cursor.plan.layouts[-1][0] < start
        if self._saved[0] is not cursor.plan or self._saved[1] != has_layout:
            self._saved = cursor.plan, has_layout, pickle.dumps(cursor.state(reached=start + has_layout))
        return Position(batches, skip, self._saved[2], start)

    def _in_todays_batches(self, position: Position) -> Position:
        """The batches to skip were counted in the micro-batch size that the saving run had."""
        state, sampler = position.loader_state(), copy.copy(self._loader.batch_sampler)
        sampler.load_state_dict(state)
        plan, start = cursor_of(sampler).plan, cursor_of(sampler).step_start
        old = read_plan(state, plan.order)
        alike = old.deals_like(plan, start)
        if alike and old.layout[:2] == plan.layout[:2] and not old.layout.whole_steps:
            return position
        stop = plan.after_batches(start, position.skip, old)
        if not (alike and plan.ends_a_batch(start, stop)):
            raise StateMismatchError(
                f"The state was saved inside a step, at sample {stop}, where no batch of this loader ends.\nResume "
                f"with the earlier sizes (micro_batch_size={old.layout.micro_batch_size}). Change them between steps."
            )
        skip = plan.count_batches(start, stop)
        saved = pickle.dumps(cursor_of(sampler).state(reached=stop))
        return Position(max(position.batches - position.skip, 0) + skip, skip, saved)

    def _dropping_short_end(self, rounds: Iterator[Round]) -> Iterator[Round]:
        held: list[Round] = []
        for found in rounds:
            yield from held
            short = len(found.batches) < self._per_round or count_rows(found.batches[0]) < (self._min_rows or 0)
            held = [found] if short else []
            if not short:
                yield found

    def _here(self, batches: int = 0, skip: int = 0) -> Position:
        saved = pickle.dumps(self._loader.state_dict()) if self._stateful else None
        return Position(batches, skip, saved, shuffle=self._shuffle.save())

    def _restore(self, position: Position) -> None:
        if position.saved is not None:
            self._tell_epoch()
            self._loader.load_state_dict(position.loader_state())
            self._loader.state_dict()  # torchdata looks at loaded state only when it is next asked for something.
        self._shuffle.restore(position.shuffle)
        self._go_to(position._replace(shuffle=self._shuffle.save()))

    def _go_to(self, position: Position) -> None:
        self._rounds, self._failure, self.start = None, None, position

    def _epoch_hooks(self) -> list[Any]:
        if self._resumable:  # Its epoch follows from its position.
            return []
        if hasattr(self._loader, "set_epoch"):
            return [self._loader.set_epoch]
        parts: list[Any] = [*samplers_of(self._loader), getattr(self._loader, "dataset", None)]
        return [part.set_epoch for part in {id(part): part for part in parts}.values() if hasattr(part, "set_epoch")]

    def _tell_epoch(self) -> None:
        for hook in self._epoch_hooks():
            hook(self.epoch)


def samplers_of(loader: Any) -> list[Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = (batch_sampler, getattr(batch_sampler, "sampler", None), getattr(loader, "sampler", None))
    return [sampler for sampler in samplers if sampler is not None]


def _length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def _marking_last(rounds: Iterator[Round]) -> Generator[tuple[Round, bool], None, None]:
    """An error met while looking ahead waits its turn, so that the good round before it is delivered."""
    for held in itertools.islice(rounds, 1):
        try:
            for following in rounds:
                yield held, False
                held = following
        except Exception:
            yield held, False
            raise
        yield held, True
