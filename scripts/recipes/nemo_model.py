"""Trains a tiny NeMo language model. Stop it at any time, and start it again on any number of processes.

python scripts/recipes/nemo_model.py trainer.devices=1
python scripts/recipes/nemo_model.py trainer.devices=2
"""

import hydra
import lightning.pytorch as pl
import torch
from nemo.core import ModelPT
from nemo.utils.exp_manager import exp_manager
from omegaconf import DictConfig

from megasamplers.integrations.nemo import SamplerDataMixin


class TinyLanguageModel(SamplerDataMixin, ModelPT):
    def __init__(self, cfg: DictConfig, trainer: pl.Trainer | None = None) -> None:
        super().__init__(cfg, trainer)
        self.embedding = torch.nn.Embedding(cfg.vocab_size, cfg.hidden_size)
        self.head = torch.nn.Linear(cfg.hidden_size, cfg.vocab_size)

    def build_dataset(self, config: DictConfig, split: str) -> list[dict[str, torch.Tensor]]:
        """Return your own dataset here. These samples count upwards from a random token."""
        generator = torch.Generator().manual_seed(1 if split == "train" else 2)
        starts = torch.randint(self.cfg.vocab_size, (config.num_samples, 1), generator=generator)
        return [{"tokens": tokens} for tokens in (starts + torch.arange(9)) % self.cfg.vocab_size]

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """The loss of each sample."""
        logits = self.head(self.embedding(tokens[:, :-1]))
        return torch.nn.functional.cross_entropy(logits.transpose(1, 2), tokens[:, 1:], reduction="none").mean(1)

    def training_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> torch.Tensor:
        return self(batch["tokens"]).mean()

    def on_validation_epoch_start(self) -> None:
        self.totals = torch.zeros(2, device=self.device)

    def validation_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> None:
        real = ~batch["is_padding"]  # Leaving padding out makes the mean the same on any number of processes.
        self.totals += torch.stack([self(batch["tokens"])[real].sum(), real.sum()])

    def on_validation_epoch_end(self) -> None:
        loss, count = self.trainer.strategy.reduce(self.totals, reduce_op="sum")
        self.log("val_loss", loss / count, prog_bar=True)

    @classmethod
    def list_available_models(cls) -> list[str]:
        return []


@hydra.main(config_path=".", config_name="nemo_model", version_base="1.3")
def main(cfg: DictConfig) -> None:
    pl.seed_everything(0)
    trainer = pl.Trainer(**cfg.trainer)
    exp_manager(trainer, cfg.exp_manager)
    with trainer.init_module():  # In the Trainer's precision, or a checkpoint would be rounded as it is loaded.
        model = TinyLanguageModel(cfg.model, trainer)
    trainer.fit(model)


if __name__ == "__main__":
    main()
