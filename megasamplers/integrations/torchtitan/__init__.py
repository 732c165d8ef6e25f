"""torchtitan's unmodified trainer, on a corpus."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Mapping, Sequence
from typing import Any

from torch.distributed.checkpoint import CheckpointException

from megasamplers.errors import SamplerConfigError, StateMismatchError

_VERSION = "0.3.0"


def train(settings: Mapping[str, Any], arguments: Sequence[str]) -> None:
    """What `python -m torchtitan.train ARGUMENTS` does, with the corpus in `settings` in place of its loaders."""
    _check_version()
    from megasamplers.integrations.torchtitan.loader import use_corpus

    program: Any = importlib.import_module("torchtitan.train")

    class Manager(program.ConfigManager):  # torchtitan's @override would show us the loader's node alone.
        def parse_args(self) -> Any:
            config = super().parse_args(list(arguments))
            use_corpus(config, settings)
            return config

    program.ConfigManager = Manager
    try:
        program.main()
    except CheckpointException as error:
        if not any("dataloader.bytes" in str(failure) for failure, _ in error.failures.values()):
            raise
        raise StateMismatchError(
            "This checkpoint can't say which tokens of the corpus were trained on. It was saved with torchtitan's own "
            "loader, or as a run's last under --checkpoint.last_save_model_only, which is torchtitan's default.\nIn "
            "that case go on from an earlier one, with --checkpoint.load_step. To begin a new run from its weights, "
            "give a new --dump_folder, and the step's absolute path as --checkpoint.initial_load_path with "
            "--checkpoint.initial_load_model_only."
        ) from None


def _check_version() -> None:
    """Its loaders' arguments and the shape of a batch change from one release to the next.

    On its main branch at b5bcd76, which we have read but not run, `BaseDataLoader` is in `components.data.loader`.
    Sizes are in tokens (`max_context_length`, `num_tokens_per_batch`, `num_tokens_per_train_step`), batches are flat,
    and the validator sets `repeat` in place of `infinite`.
    """
    remedy = f"Install the release with: pip install torchtitan=={_VERSION}"
    if not importlib.util.find_spec("torchtitan"):
        raise SamplerConfigError(f"torchtitan is not installed. {remedy}")
    found = getattr(importlib.import_module("torchtitan"), "__version__", "unknown")
    if found.partition("+")[0] != _VERSION:
        raise SamplerConfigError(f"torchtitan is version {found}, and only {_VERSION} is supported. {remedy}")
    # A checkout in the working directory reports the version of whatever is installed.
    if not importlib.util.find_spec("torchtitan.components.dataloader"):
        raise SamplerConfigError(f"This torchtitan says that it is {found}, but has other loaders. {remedy}")
