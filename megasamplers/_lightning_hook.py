"""What Lightning loads for every Trainer, through the entry point `callbacks_factory`.

Most Trainers use none of our samplers. So this loads no adapter and changes nothing until it meets one, and then hands
over to `integrations.lightning`.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

from megasamplers._lightning_parts import (
    DEEPSPEED_HOOK,
    STATE_KEY,
    holds_sampler,
    loader_hooks,
    sampler_of,
    small_parts,
    source_loader,
    wrap,
)


def for_lightning(package: str = "lightning.pytorch") -> Any:
    return _watcher_class(package)()


def for_pytorch_lightning() -> Any:
    return for_lightning("pytorch_lightning")


@functools.cache
def _watcher_class(package: str) -> type:
    """Each of the two packages accepts only subclasses of its own Callback."""
    return type("SamplerWatcher", (_Watcher, importlib.import_module(package).Callback), {"_package": package})


class _Watcher:
    state_key = STATE_KEY  # Or else Lightning would ask the user for the callback that saved under this key.
    _package: str

    def __init__(self) -> None:
        self._undo: list[Callable[[], None]] = []
        self._checkpoint: dict[str, Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return for_lightning, (self._package,)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if any(each.state_key == STATE_KEY and not isinstance(each, _Watcher) for each in trainer.callbacks):
            return
        if getattr(trainer.strategy, "_device_mesh", None) is not None and "megasamplers.ranks" in sys.modules:
            return self._hand_over(trainer, stage)  # A sampler that the model is about to build needs that mesh.
        for owner, name in loader_hooks(trainer):
            self._undo.append(wrap(owner, name, functools.partial(self._meet, trainer, stage, owner, name)))
        if hasattr(trainer.strategy, DEEPSPEED_HOOK):
            self._undo.append(wrap(trainer.strategy, DEEPSPEED_HOOK, functools.partial(self._peek, trainer, stage)))

    def _peek(self, trainer: Any, stage: str, stock: Callable[[], None]) -> None:
        if sampler_of(source_loader(trainer)) is None:
            return stock()
        self._hand_over(trainer, stage)
        getattr(trainer.strategy, DEEPSPEED_HOOK)()

    def _meet(self, trainer: Any, stage: str, owner: Any, name: str, stock: Callable[[Any], Any], loader: Any) -> Any:
        if not holds_sampler(loader):
            return stock(loader)
        if self not in trainer.callbacks:  # A Tuner has put its own in their place, for a trial that nobody resumes.
            return stock(loader) if owner is trainer.strategy else False
        self._hand_over(trainer, stage)
        return getattr(owner, name)(loader)

    def _hand_over(self, trainer: Any, stage: str) -> None:
        from megasamplers.integrations.lightning.automatic import add_to

        checkpoint = self._checkpoint
        self.teardown()
        add_to(trainer, stage, checkpoint)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._checkpoint = small_parts(checkpoint) if self._undo else None
        if self._checkpoint and self._checkpoint["callbacks"][STATE_KEY]:  # The loader may depend on the saved epoch.
            self._hand_over(trainer, "fit")

    def on_train_start(self, *_: Any) -> None:
        self._checkpoint = None

    def teardown(self, *_: Any, **__: Any) -> None:
        self._checkpoint = None
        while self._undo:
            self._undo.pop()()

    on_exception = teardown
