"""What Lightning loads for every Trainer, through the entry point `callbacks_factory`.

Most Trainers use none of our samplers. So this imports nothing and changes nothing until it meets one, and then hands
over to `integrations.lightning`.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Mapping
from typing import Any

STATE_KEY = "SamplerCheckpoint"
DEEPSPEED_HOOK = "_format_config"  # That strategy looks at the training loader before the Trainer does.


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


def sampler_of(loader: Any) -> Any:
    """The sampler that makes the loader's batches, if it is one of ours, and otherwise None."""
    sampler = getattr(loader, "batch_sampler", None)
    sampler = getattr(loader, "sampler", None) if sampler is None else sampler  # As with batch_size=None.
    return sampler if _is_ours(sampler) else None


def holds_sampler(loader: Any) -> bool:
    """Whether it has one of ours at all, also behind a wrapper, where its position can't be followed."""
    if "megasamplers.sampling.sampler" not in sys.modules:
        return False
    parts = [part for name, part in getattr(loader, "__dict__", {}).items() if name != "dataset"]
    inner = (each for part in parts for each in getattr(part, "__dict__", {}).values())
    return sampler_of(loader) is not None or any(map(_is_ours, (*parts, *inner)))


def _is_ours(sampler: Any) -> bool:
    module = sys.modules.get("megasamplers.sampling.sampler")  # If it was never imported, there is none.
    return module is not None and isinstance(sampler, module.Sampler)


def source_loader(trainer: Any) -> Any:
    source = trainer.fit_loop._data_source  # noqa: SLF001
    return source.dataloader() if source.is_defined() else None


def loader_hooks(trainer: Any) -> list[tuple[Any, str]]:
    """The methods that each loader passes through: the test for adding a DistributedSampler, and the strategy's."""
    hooks = (
        (getattr(trainer, "_data_connector", None), "_requires_distributed_sampler"),
        (trainer.strategy, "process_dataloader"),
    )
    return [(owner, name) for owner, name in hooks if hasattr(owner, name)]


def small_parts(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """All that says where a run stands. The checkpoint is read before the loader exists, and is too large to keep."""
    kept = {key: checkpoint[key] for key in ("global_step", "consumed_samples", "loops") if key in checkpoint}
    for key, value in checkpoint.items():
        if isinstance(value, Mapping) and "hyper_parameters" not in str(key) and "consumed_samples" in value:
            kept[key] = {"consumed_samples": value["consumed_samples"]}  # A data module's state.
    return kept | {"callbacks": {STATE_KEY: checkpoint.get("callbacks", {}).get(STATE_KEY)}}


def wrap(owner: Any, name: str, replacement: Callable[..., Any]) -> Callable[[], None]:
    """Has `replacement` called with the object's method and its arguments. The result undoes that."""
    own = {name: vars(owner)[name]} if name in vars(owner) else {}
    setattr(owner, name, functools.partial(replacement, getattr(owner, name)))

    def undo() -> None:
        vars(owner).pop(name, None)
        vars(owner).update(own)

    return undo
