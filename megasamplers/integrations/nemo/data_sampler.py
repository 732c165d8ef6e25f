"""NeMo 2's data sampler plug-in. Importing `nemo.lightning` takes seconds, so this loads on first use."""

from __future__ import annotations

import inspect
from typing import Any

from torch.utils.data import DataLoader

from megasamplers._lightning_parts import sampler_of
from megasamplers.compat.nemo2 import add_megatron_sampler
from megasamplers.config import build_dataloader
from megasamplers.config.nemo import loader_settings
from megasamplers.config.settings import sampler_node
from megasamplers.errors import SamplerConfigError
from megasamplers.integrations.lightning import SamplerCheckpoint, run_of, saved_by
from megasamplers.integrations.lightning.loop import stop_splitting_by_rank
from megasamplers.integrations.nemo.data_modules import KeptDataSampler, limit_in_whole_steps
from megasamplers.loading.loader import ResumableLoader
from megasamplers.loading.options import options_of
from megasamplers.sampling.sampler import Sampler, control_of

try:
    from lightning.pytorch import LightningDataModule
    from megatron.core.num_microbatches_calculator import update_num_microbatches
    from nemo.lightning.io.mixin import IOMixin, track_io
    from nemo.lightning.pytorch.plugins import MegatronDataSampler as _NeMoDataSampler
except ImportError as error:
    raise ImportError(
        'MegatronDataSampler needs NeMo 2 and Megatron Core. Install the extras: pip install ".[nemo,megatron]"'
    ) from error

_MODES = {"sanity_check": "validation", "validate": "validation", "test": "test", "predict": "predict"}
_NEMOS = inspect.signature(_NeMoDataSampler.__init__)
_SAMPLER = inspect.Parameter("sampler", inspect.Parameter.KEYWORD_ONLY, default=None)


class MegatronDataSampler(_NeMoDataSampler, IOMixin):
    """NeMo 2's plug-in, whose training loader is a ResumableLoader with its state in checkpoints.

    Import it from `megasamplers.integrations.nemo`, beside NeMo 2. A loader that already has one of this package's
    samplers keeps it, and other evaluation loaders yield what NeMo's would.

    - It adds `SamplerCheckpoint`, and turns `use_distributed_sampler` off.
    - A fine-tuning module's `setup` makes its own data sampler. Ours stays, and takes that one's `dataloader_type` if
      it has no order yet. For this, building ours makes `data_sampler` a property of `LightningDataModule`.
    - Training goes on when a ramp-up changes the size, where NeMo's stops.
    - `limit_train_batches` counts steps under a pretraining module, and otherwise batches, rounded up to whole steps.
    - A test or prediction loader with no `mode` is padded and marked in `is_padding`, except under the type "batch".
    - `io_dump` records it, and any `SamplerCheckpoint` made after the import.

    Args:
        *args: NeMo's arguments.
        sampler: A config as `build_sampler` takes it, for any other loader. By default, that of `dataloader_type`.
        **kwargs: NeMo's arguments.

    Raises:
        SamplerConfigError: If a sampler's batch sizes are not those of Megatron's micro-batch calculator.

    Example::

        MegatronStrategy(data_sampler=MegatronDataSampler(2048, 2, 256, sampler={"name": "shuffled"}))
    """

    def __init__(self, *args: Any, sampler: Any = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.sampler = sampler
        LightningDataModule.data_sampler = KeptDataSampler(_keeps)  # type: ignore[attr-defined]
        self._callback = SamplerCheckpoint()
        self._has_own_order = sampler is not None or "dataloader_type" in _NEMOS.bind(self, *args, **kwargs).arguments

    # NeMo records a run's arguments by name, for io_dump.
    __init__.__signature__ = _NEMOS.replace(parameters=[*_NEMOS.parameters.values(), _SAMPLER])  # type: ignore[attr-defined]

    def io_transform_args(self, init_fn: Any, *args: Any, sampler: Any = None, **kwargs: Any) -> dict[str, Any]:
        plain = None if sampler is None else sampler_node(sampler)  # NeMo can't record a DictConfig.
        return super().io_transform_args(init_fn, *args, sampler=plain, **kwargs)

    def connect(self, trainer: Any) -> None:
        super().connect(trainer)
        stop_splitting_by_rank(trainer)  # NeMo throws the DistributedSampler away, but Lightning can't add it to ours.
        self._given_limit = trainer.limit_train_batches  # The data module changes it next.
        present = [each for each in trainer.callbacks if isinstance(each, SamplerCheckpoint)]
        self._callback = present[0] if present else SamplerCheckpoint()
        if not present:
            trainer.callbacks.insert(0, self._callback)

    def transform_dataloader(self, dataloader: DataLoader[Any], consumed_samples: int = 0) -> DataLoader[Any]:
        stage = self.trainer.state.stage if hasattr(self, "trainer") else None
        mode = getattr(dataloader, "mode", None) or _MODES.get(stage.value if stage else "", "train")
        has_ours = isinstance(dataloader.batch_sampler, Sampler)
        options = options_of(dataloader)
        if mode in ("test", "predict") and not (has_ours or hasattr(dataloader, "mode")) and not self._takes_steps:
            # NeMo's sampler would leave a rank with an empty batch, and the others waiting for it.
            config = {"micro_batch_size": self.micro_batch_size, "global_batch_size": self.global_batch_size}
            return build_dataloader(dataloader.dataset, config, name="evaluation", **options)
        if mode != "train":
            sizes = self.micro_batch_size, self.global_batch_size
            kind = {"dataloader_type": self.dataloader_type, "dataloader_mode": mode, "drop_last": mode == "validation"}
            return (
                dataloader if has_ours else add_megatron_sampler(dataloader, *sizes, rank=None, world_size=None, **kind)
            )
        if isinstance(dataloader, ResumableLoader):
            loader = dataloader
        elif has_ours:
            loader = ResumableLoader(dataloader.dataset, sampler_of(dataloader), **options)
        else:
            loader = self._training_loader(dataloader.dataset, options, consumed_samples or self.init_consumed_samples)
        self._check_shape(loader.batch_sampler)
        if hasattr(self, "_given_limit"):
            batches = control_of(loader.batch_sampler).plan.batches_in_step()
            self.trainer.limit_train_batches = limit_in_whole_steps(self.trainer, self._given_limit, batches)
        return loader

    @property
    def _takes_steps(self) -> bool:
        return self.dataloader_type == "batch"

    def _training_loader(self, dataset: Any, options: dict[str, Any], count: int) -> ResumableLoader:
        settings = loader_settings({}, vars(self), training=True)
        if not saved_by(self._callback).has_position:  # Or else the callback moves it, and knows more than the count.
            settings.setdefault("consumed_samples", count)
        return build_dataloader(dataset, settings, **options)

    def _check_shape(self, sampler: Any) -> None:
        """NeMo hands these two settings to Megatron's schedule, whatever the batches are like."""
        whole_steps = control_of(sampler).plan.layout.whole_steps
        if sampler.micro_batch_size != self.micro_batch_size or whole_steps != self._takes_steps:
            raise SamplerConfigError(
                f"The data sampler has micro_batch_size={self.micro_batch_size} and dataloader_type="
                f"{self.dataloader_type}, but the loader's {type(sampler).__name__} has micro_batch_size="
                f"{sampler.micro_batch_size} and yields {'whole steps' if whole_steps else 'micro-batches'}.\n"
                "Give both the same size, and set dataloader_type=batch for batch samplers only."
            )

    def compute_consumed_samples(self, steps_since_resume: int = 0) -> int:
        """The count after this many steps since `init_global_step`, exact under a ramp-up too."""
        if (run := run_of(self._callback)) is None:
            state = saved_by(self._callback).sampler
            return state["consumed_samples"] if state else super().compute_consumed_samples(steps_since_resume)
        # NeMo asks both inside a step, for the count at its end, and when it saves. Validation is not a step ahead.
        ahead = self.trainer.training and steps_since_resume + self.init_global_step > self.trainer.global_step
        steps = control_of(run.loader.batch_sampler).plan.steps
        return steps.after(steps.count(run.position) + ahead)

    def on_megatron_step_start(self, step: Any) -> Any:
        if (run := run_of(self._callback)) and self.trainer.training:
            # NeMo leaves Megatron's calculator behind in the first step, which matters under a ramp-up.
            update_num_microbatches(run.position, consistency_check=False)
            size = control_of(run.loader.batch_sampler).plan.steps.size_at(run.position)
            if size != self.current_global_batch_size:
                raise SamplerConfigError(
                    f"At consumed_samples={run.position} the sampler has global_batch_size={size}, but Megatron's "
                    f"calculator has {self.current_global_batch_size}.\nGive the sampler and the data sampler the same "
                    "global_batch_size and rampup_batch_size."
                )
        return super().on_megatron_step_start(step)

    def on_megatron_microbatches_start(self, step: Any) -> None:
        """NeMo's stops the run whenever a ramp-up changes the size, because its own loader can't follow."""

    def __repr__(self) -> str:
        sizes = f"micro_batch_size={self.micro_batch_size}, global_batch_size={self.global_batch_size}"
        return f"{type(self).__name__}({sizes}, sampler={self.sampler or self.dataloader_type!r})"


def _keeps(old: Any, new: Any) -> bool:
    """NeMo's own doesn't replace ours, which takes its `dataloader_type` unless it was given an order."""
    keeps = isinstance(old, MegatronDataSampler) and type(new) is _NeMoDataSampler
    if keeps and not old._has_own_order:  # noqa: SLF001
        old.dataloader_type = new.dataloader_type
    return keeps


def _both_arguments(_: Any, init_fn: Any, **kwargs: Any) -> dict[str, Any]:
    """When NeMo loads a record with one value, it takes that for a file's name."""
    return {"strict": True, "micro_batch_seed": None} | kwargs


track_io(SamplerCheckpoint).io_transform_args = _both_arguments  # Or else it is pickled, and NeMo won't load that.
