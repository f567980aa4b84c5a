"""What TRL's `SFTTrainer` needs beyond a plain `Trainer`.

It insists on a Hugging Face dataset, whose rows its collator pads and labels. A loader's batches are whole already, so
a stand-in takes the loader past the constructor, and the rest of the collator's work is done on the batch.
"""

import sys
from typing import Any

import transformers

from rowfeed._errors import warn
from rowfeed.transformers._documents import Inputs

_LABEL_SETTINGS = ("assistant_only_loss", "completion_only_loss")
_PACKING_SETTINGS = ("packing", "eval_packing", "padding_free")


def is_sft(trainer: Any) -> bool:
    return isinstance(trainer, _trl_class("SFTTrainer"))


def refuse_other_trainers(trainer: Any) -> None:
    """TRL's other trainers, also those built on `SFTTrainer`, need what their own collators make of each row."""
    own = next((kind for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.")), None)
    if own is not None and own is not _trl_class("SFTTrainer"):
        raise TypeError(
            f"Of TRL's trainers, only SFTTrainer can read a rowfeed Loader. Give {own.__name__} a Hugging Face "
            "dataset, such as datasets.Dataset.from_parquet(files)."
        )


def is_usual_collator(collator: Any) -> bool:
    return type(collator) is _trl_class("DataCollatorForLanguageModeling")


def _trl_class(name: str) -> Any:
    # If TRL was never imported, nothing is an instance of its classes.
    return getattr(sys.modules.get("trl.trainer.sft_trainer"), name, ())


def stand_in() -> Any:
    """Return a dataset that `SFTTrainer` takes for tokenized text."""
    import datasets

    return datasets.Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]})


def check_settings(settings: Any, formatting_func: Any) -> None:
    """Name the settings with which TRL would have prepared a dataset, since they cannot change a loader's batches."""
    advice = "tokenize_chat chooses the text and its labels, and TokenDataset packs them."
    for name in _LABEL_SETTINGS:
        if getattr(settings, name, False):
            raise ValueError(f"Leave out {name}, since a Loader's batches have their own labels: {advice}")
    ignored = [name for name in _PACKING_SETTINGS if getattr(settings, name, False)]
    if formatting_func is not None:
        ignored.append("formatting_func")
    if ignored:
        warn(f"SFTTrainer does not apply {' or '.join(ignored)} to a Loader's batches: {advice}")


def model_arguments(trainer: Any) -> list[str]:
    """Return the keys that the model takes. `SFTTrainer` itself lists those that its collator takes."""
    if not is_sft(trainer):
        trainer._set_signature_columns_if_needed()
        return list(trainer._signature_columns)
    own, trainer._signature_columns = trainer._signature_columns, None
    transformers.Trainer._set_signature_columns_if_needed(trainer)
    found, trainer._signature_columns = trainer._signature_columns, own
    return list(found)


def with_labels(batch: Inputs) -> Inputs:
    """Return the batch with its tokens as its labels, if it has no others."""
    if getattr(batch.get("input_ids"), "ndim", 0) != 2:
        raise ValueError(
            f"SFTTrainer needs batch['input_ids'] as [rows, tokens], among the keys {list(batch)}. Read a "
            "TokenDataset, or give columns= with Padded('input_ids', mask='attention_mask') and Padded('labels')."
        )
    return {"labels": batch["input_ids"], **batch}
