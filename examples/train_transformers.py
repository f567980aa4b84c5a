"""Train and evaluate a small text classifier with Hugging Face's Trainer.

torchrun --nproc-per-node 2 examples/train_transformers.py
"""

import common
import torch
import transformers
from accelerate import PartialState

import rowfeed as rf
from rowfeed.transformers import TrainerMixin

COLUMNS = {
    "input_ids": rf.Padded("tokens", dtype="int64", mask="attention_mask"),
    "labels": rf.Column("label", dtype="int64"),
}


class Trainer(TrainerMixin, transformers.Trainer):
    pass


def accuracy(results):
    return {"accuracy": (results.predictions.argmax(-1) == results.label_ids).mean()}


def main():
    options = common.parse_options(__doc__, "transformers")
    arguments = transformers.TrainingArguments(
        options.output,
        num_train_epochs=options.epochs,
        gradient_accumulation_steps=2,
        learning_rate=0.01,
        eval_strategy="epoch",
        save_steps=options.save_every,
        save_total_limit=2,
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
    )
    transformers.set_seed(0)
    config = transformers.BertConfig(
        vocab_size=common.VOCABULARY, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    training, validation = rf.ParquetDataset(options.data).split(0.2, seed=0)
    trainer = Trainer(
        transformers.BertForSequenceClassification(config),
        arguments,
        train_dataset=rf.Loader(training, options.batch_size, columns=COLUMNS, shuffle=True),
        eval_dataset=rf.Loader(validation, options.batch_size, columns=COLUMNS),
        compute_metrics=accuracy,
    )
    # Trainer writes trainer_state.json last, so a checkpoint without it was interrupted.
    finished = [path.parent for path in options.output.glob("checkpoint-*/trainer_state.json")]
    latest = max(finished, key=lambda path: int(path.name.removeprefix("checkpoint-")), default=None)
    trainer.train(resume_from_checkpoint=latest)
    trainer.save_model(options.output / "model")


if __name__ == "__main__":
    main()
    # After the model is freed: if that held the last reference to a gloo group, torch could deadlock.
    PartialState().destroy_process_group()
