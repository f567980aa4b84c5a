"""Train and validate with Lightning, whose checkpoints hold the loader's position.

torchrun --nproc-per-node 2 examples/train_lightning.py
"""

import os

import common
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn.functional import binary_cross_entropy_with_logits

import rowfeed as rf


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = common.make_model()

    def training_step(self, batch):
        return binary_cross_entropy_with_logits(self.model(batch["dense"]), batch["label"])

    def validation_step(self, batch):
        correct = (self.model(batch["dense"]) > 0) == batch["label"]
        # With batch_size, a short last batch counts for just its rows.
        self.log("accuracy", correct.float().mean(), batch_size=len(correct), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)


class Data(lightning.LightningDataModule):
    """Lightning saves a bare loader's state too, but asks for its length before it restores that state.

    A data module is restored earlier, which keeps the length right on another number of ranks.
    """

    def __init__(self, path, batch_size):
        super().__init__()
        training, validation = rf.ParquetDataset(path).split(0.2, seed=0)
        # The loaders look for their rank at first use, when Lightning has started the process group.
        self.training = rf.Loader(training, batch_size, columns=common.COLUMNS, shuffle=True)
        self.validation = rf.Loader(validation, batch_size, columns=common.COLUMNS)

    def train_dataloader(self):
        return self.training

    def val_dataloader(self):
        return self.validation

    def state_dict(self):
        return self.training.state_dict()

    def load_state_dict(self, state):
        self.training.load_state_dict(state)


def main():
    options = common.parse_options(__doc__, "lightning")
    trainer = lightning.Trainer(
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        max_epochs=options.epochs,
        callbacks=[ModelCheckpoint(options.output, every_n_train_steps=options.save_every, save_last=True)],
        # An epoch that began on another number of ranks has a length of its own.
        reload_dataloaders_every_n_epochs=1,
        logger=False,
    )
    last = options.output / "last.ckpt"
    trainer.fit(Classifier(), Data(options.data, options.batch_size), ckpt_path=last if last.exists() else None)
    trainer.save_checkpoint(last)
    if trainer.is_global_zero and "accuracy" in trainer.callback_metrics:
        print(f"accuracy {trainer.callback_metrics['accuracy']:.3f}")


if __name__ == "__main__":
    main()
