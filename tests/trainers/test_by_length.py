"""Batches by length under trainers that count steps."""

import numpy as np
import pyarrow as pa
import pytest

import rowfeed as rf

torch = pytest.importorskip("torch")

TABLE = pa.table({"id": np.arange(200), "n": np.random.default_rng(0).lognormal(2, 0.8, 200).clip(1, 60)})


def by_length(is_mix):
    # Each epoch of the mix has longer rows than the one before, and so more steps.
    source = rf.Mix([(TABLE.sort_by("n"), 1)], rows=60) if is_mix else TABLE
    return rf.Loader(source, rf.ByLength("n", 120), columns=["id"], shuffle=not is_mix, window_rows=70)


def three_epochs(is_mix):
    loader = by_length(is_mix)
    return [batch["id"].tolist() for _ in range(3) for batch in loader]


@pytest.mark.parametrize("is_mix", [False, True])
def test_hugging_faces_trainer_takes_whole_epochs_and_resumes(tmp_path, is_mix):
    transformers = pytest.importorskip("transformers")

    class Trainer(rf.transformers.TrainerMixin, transformers.Trainer):
        pass

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

        def forward(self, id):
            self.seen.append(id.tolist())
            return {"loss": ((self.weight - id) ** 2).mean(), "logits": id[:, None].float()}

    def trained(checkpoint=None, **arguments):
        quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "num_train_epochs": 3, "save_steps": 7}
        arguments = transformers.TrainingArguments(tmp_path, **quiet | arguments)
        trainer = Trainer(Model(), arguments, train_dataset=by_length(is_mix))
        trainer.train(checkpoint)
        assert trainer.state.global_step == trainer.state.max_steps
        return trainer

    expected, whole = three_epochs(is_mix), trained()
    assert whole.model.seen == expected
    assert trained(str(tmp_path / "checkpoint-7"), save_strategy="no").model.seen == expected[7:]
    assert trained(max_steps=len(expected) - 1, save_strategy="no").model.seen == expected[:-1]
    predicted = whole.predict(rf.Loader(TABLE, rf.ByLength("n", 120), columns=["id"])).predictions
    assert sorted(predicted[1].ravel() if isinstance(predicted, tuple) else predicted.ravel()) == list(range(200))


@pytest.mark.filterwarnings("ignore")
def test_lightning_takes_whole_epochs_or_is_told_how_to():
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

        def training_step(self, batch):
            self.seen.append(batch["id"].tolist())
            return self.weight**2

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    def seen(is_mix, **options):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
        lightning.Trainer(max_epochs=3, **quiet, **options).fit(model := Model(), by_length(is_mix))
        return model.seen

    assert seen(is_mix=False) == three_epochs(is_mix=False)
    with pytest.raises(RuntimeError, match="reload_dataloaders_every_n_epochs=1"):
        seen(is_mix=True)
    assert seen(is_mix=True, reload_dataloaders_every_n_epochs=1) == three_epochs(is_mix=True)
