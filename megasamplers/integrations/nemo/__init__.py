"""Loaders for NeMo's models from their config, and for NeMo 2 a data sampler that MegatronStrategy keeps."""

from __future__ import annotations

import abc
import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any

from omegaconf import OmegaConf, open_dict

from megasamplers._lightning_parts import STATE_KEY
from megasamplers.config import build_dataloader
from megasamplers.config.nemo import (
    EPOCH_END_KEYS,
    corpus_settings,
    loader_settings,
    names_an_order,
    setting,
    split_node,
)
from megasamplers.config.settings import sampler_node
from megasamplers.corpus.dataset import Corpus
from megasamplers.corpus.lists.data_path import NoSuchPartError
from megasamplers.datasets.views import parts_of
from megasamplers.errors import SamplerConfigError
from megasamplers.loading.loader import ResumableLoader
from megasamplers.rows.packed import PackedDataset
from megasamplers.sampling.sampler import fits

try:
    import nemo

    from megasamplers.integrations.lightning import SamplerCheckpoint, run_of
    from megasamplers.integrations.lightning.setup import epoch_lengths
    from megasamplers.integrations.lightning.steered import SteeredRun
except ImportError as error:
    raise ImportError(
        'megasamplers.integrations.nemo needs NeMo. Install the extra "nemo": pip install ".[nemo]"'
    ) from error

_IS_NEMO_2 = nemo.__version__.startswith("2.")

__all__ = ["SamplerDataMixin"]
if _IS_NEMO_2:
    __all__ += ["MegatronDataSampler"]


class SamplerDataMixin(abc.ABC):
    """Gives a ModelPT its three `setup_*_data` methods, and exact resumes. List it before ModelPT.

    The model supplies `build_dataset`, unless the sampler is `corpus` and the config has a `data_prefix` or the
    sampler has `sources`. The mixin adds a SamplerCheckpoint to the Trainer if there is none.

    Raises:
        SamplerConfigError: If ModelPT is listed first, or the config's sampler has a bad key or no dataset.

    Example::

        class Model(SamplerDataMixin, ModelPT):
            def build_dataset(self, config, split):
                return TextDataset(config.path)
    """

    cfg: Any
    _trainer: Any
    _own_callback: SamplerCheckpoint | None = None
    _counted_horizon = False
    _loader_as_released: Callable[[], ResumableLoader] | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Not in __init_subclass__, which ModelPT doesn't pass on.
        if any(base.__name__ == "ModelPT" for base in cls.__mro__[: cls.__mro__.index(SamplerDataMixin)]):
            raise SamplerConfigError(f"ModelPT hides the mixin's methods. Write {cls.__name__}(SamplerDataMixin, ...).")
        return super().__new__(cls)

    def build_dataset(self, config: Any, split: str) -> Any:
        """The dataset for "train", "validation" or "test", or None. Its `collate_fn` is used if it has one.

        Without `defer_setup`, ModelPT calls this from its constructor.
        """
        raise SamplerConfigError(
            f"{type(self).__name__} has no dataset for {split}.\nWrite build_dataset(self, config, split), or set "
            "sampler: corpus beside data.data_prefix, or with sources."
        )

    def setup_training_data(self, train_data_config: Any) -> None:
        """Builds the training loader from that node of the config, or with None removes it."""
        self._train_dl = self._loader_for(train_data_config, "train")

    def setup_validation_data(self, val_data_config: Any) -> None:
        """The same for validation."""
        self._validation_dl = self._loader_for(val_data_config, "validation")

    def setup_test_data(self, test_data_config: Any) -> None:
        """The same for testing."""
        self._test_dl = self._loader_for(test_data_config, "test")

    def _loader_for(self, config: Any, split: str) -> ResumableLoader | None:
        if config is None:
            return None
        config = config if OmegaConf.is_config(config) else OmegaConf.create(config)
        settings = loader_settings(self.cfg, config, training=split == "train")
        has_builder = getattr(self.build_dataset, "__func__", None) is not SamplerDataMixin.build_dataset
        dataset = self.build_dataset(self._with_data_node(config, split), split) if has_builder else None
        if self.cfg.get("train_ds") is not None or config is not split_node(self.cfg, split):
            self._update_dataset_config(split, config)  # type: ignore[attr-defined]
        if not has_builder:
            eod_token = getattr(getattr(self, "tokenizer", None), "eos_id", None)
            corpus = corpus_settings(self.cfg, split, eod_token=eod_token)
            return _corpus_loader(corpus, split) if corpus else self.build_dataset(config, split)
        if dataset is None:
            return None
        build = functools.partial(build_dataloader, dataset, collate_fn=getattr(dataset, "collate_fn", None))
        if split != "train":
            return build(settings)
        # Release 0.2 read neither the keys for an epoch's end, nor noticed packed rows, which are sorted by length.
        own = sampler_node(setting(self.cfg, config, "sampler"))
        as_released = settings | {key: own.get(key) for key in EPOCH_END_KEYS}
        if _is_packed(dataset) and not names_an_order(self.cfg, config):
            settings = as_released | {"name": "shuffled", "dataloader_type": None, **dict.fromkeys(EPOCH_END_KEYS)}
            settings["seed"] = setting(self.cfg, config, "seed")
        self._loader_as_released = functools.partial(build, as_released)
        return build(settings)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """A run that release 0.2 began keeps its order, where the same config now gives another."""
        super().on_load_checkpoint(checkpoint)  # type: ignore[misc]
        state = checkpoint.get("callbacks", {}).get(STATE_KEY, {}).get("sampler")
        if (
            state
            and self._loader_as_released
            and self._train_dl is not None
            and not fits(self._train_dl.batch_sampler, state)
        ):
            with contextlib.suppress(SamplerConfigError):
                if fits((loader := self._loader_as_released()).batch_sampler, state):
                    self._train_dl = loader

    def _with_data_node(self, config: Any, split: str) -> Any:
        """For `data.train_ds` and its kin, `build_dataset` finds both their keys and those of `data` itself."""
        data = self.cfg.get("data")
        if not isinstance(data, Mapping) or config is not data.get(f"{split}_ds"):
            return config
        nodes: list[Any] = [OmegaConf.to_container(node, resolve=True) for node in (data, config)]  # Keeps any ???.
        return OmegaConf.create(nodes[0] | nodes[1])

    def setup(self, stage: str | None = None) -> None:
        """Megatron-style configs keep their splits in a `data` node, and ModelPT sets up nothing from that."""
        super().setup(stage)  # type: ignore[misc]
        if self.cfg.get("train_ds") is not None:
            return
        if stage == "fit" and self._train_dl is None:
            self.setup_training_data(split_node(self.cfg, "train"))
        if stage in ("fit", "validate") and self._validation_dl in (None, []):
            self.setup_validation_data(split_node(self.cfg, "validation"))
        if stage == "test" and self._test_dl in (None, []):
            self.setup_test_data(split_node(self.cfg, "test"))

    def configure_callbacks(self) -> list[Any]:
        """The model's other callbacks, and a SamplerCheckpoint unless the Trainer has one."""
        others = super().configure_callbacks()  # type: ignore[misc]
        others = list(others) if isinstance(others, list | tuple) else [others] if others else []
        present = any(isinstance(each, SamplerCheckpoint) for each in [*others, *self._trainer.callbacks])
        seed = setting(self.cfg, split_node(self.cfg, "train") or {}, "micro_batch_seed")
        if present and seed is not None and not any(each is self._own_callback for each in self._trainer.callbacks):
            raise SamplerConfigError(
                f"The config has micro_batch_seed={seed}, but the Trainer has a SamplerCheckpoint already.\n"
                "Give micro_batch_seed to that callback, and remove it from the config."
            )
        if present:
            return others
        self._own_callback = SamplerCheckpoint(micro_batch_seed=seed)
        return [*others, self._own_callback]

    def train_dataloader(self) -> Any:
        """The training loader.

        Raises:
            SamplerConfigError: In `fit`, if the Trainer has no SamplerCheckpoint.
        """
        fitting = self._trainer is not None and self._trainer.state.fn == "fit"
        if fitting and not any(isinstance(each, SamplerCheckpoint) for each in self._trainer.callbacks):
            raise SamplerConfigError(
                f"{type(self).__name__}.configure_callbacks leaves out the SamplerCheckpoint that resuming needs.\n"
                "Include the result of super().configure_callbacks(). A Tuner removes it too: give that its own loader."
            )
        return super().train_dataloader()  # type: ignore[misc]

    def setup_optimization(self, optim_config: Any = None, optim_kwargs: Any = None) -> Any:
        """Without `max_steps`, NeMo estimates the scheduler's horizon from the dataset's size. This counts it."""
        given = self.cfg.get("optim") if optim_config is None else optim_config
        schedule = given.get("sched") if isinstance(given, Mapping) else None
        horizon = self._steps_in_all_epochs() if schedule and schedule.get("max_steps") is None else None
        self._counted_horizon = horizon is not None
        if horizon is None:
            return super().setup_optimization(optim_config, optim_kwargs)  # type: ignore[misc]
        config = copy.deepcopy(given) if OmegaConf.is_config(given) else OmegaConf.create(given)
        with open_dict(config):
            config.sched.max_steps = horizon
        result = super().setup_optimization(config, optim_kwargs)  # type: ignore[misc]
        if "optim" in self.cfg:  # NeMo has stored the copy, whose horizon would outlive this run in a .nemo file.
            self.cfg.optim = given
        return result

    def on_train_start(self) -> None:
        """Warns if a resumed run no longer ends where its scheduler does. NeMo restores that from the checkpoint."""
        super().on_train_start()  # type: ignore[misc]
        trainer = self._trainer
        runs = [
            run
            for each in trainer.callbacks
            if isinstance(each, SamplerCheckpoint) and isinstance(run := run_of(each), SteeredRun)
        ]
        if not (self._counted_horizon and runs and trainer.global_step):
            return
        end = trainer.global_step + runs[0].steps_left()
        for config in trainer.lr_scheduler_configs:
            if (horizon := getattr(config.scheduler, "max_steps", end)) != end:
                warnings.warn(
                    f"The checkpoint's learning-rate schedule ends at step {horizon}, but with today's batch size and "
                    f"data, max_epochs={trainer.max_epochs} ends at step {end}. To end with the schedule, set "
                    f"max_steps={horizon} and max_epochs=-1 in the Trainer.",
                    stacklevel=1,
                )

    def _steps_in_all_epochs(self) -> int | None:
        trainer, loader = self._trainer, self._train_dl
        if trainer is None or trainer.max_steps >= 0 or not isinstance(loader, ResumableLoader):
            return None
        if trainer.accumulate_grad_batches > 1 and loader.batch_sampler.global_batch_size is None:
            return None  # The steps are the Trainer's, as NeMo takes them to be.
        # A checkpoint moves the sampler later than this, so a resumed run counts from where the first one began.
        lengths = epoch_lengths(trainer, loader.batch_sampler, loader.consumed_samples)
        return sum(length or 0 for length in islice(lengths, max(trainer.max_epochs or 0, 0))) or None


def _is_packed(dataset: Any) -> bool:
    sources = dataset.shards.datasets if isinstance(dataset, Corpus) else [dataset]
    return any(isinstance(part, PackedDataset) for source in sources for part in parts_of(source))


def _corpus_loader(settings: dict[str, Any], split: str) -> ResumableLoader | None:
    try:
        return build_dataloader(None, settings)
    except NoSuchPartError:  # As with splits_string: 99,1,0.
        if split == "train":
            raise
        return None


def __getattr__(name: str) -> Any:
    if name != "MegatronDataSampler":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not _IS_NEMO_2:
        raise ImportError(
            f"MegatronDataSampler extends a class of NeMo 2, which NeMo {nemo.__version__} lacks. Use "
            'SamplerDataMixin, or install the extra "nemo" with NeMo 2: pip install ".[nemo,megatron]" "nemo_toolkit<3"'
        )
    from megasamplers.integrations.nemo.data_sampler import MegatronDataSampler

    return MegatronDataSampler
