"""What TRL's `SFTTrainer` needs beyond a plain `Trainer`.

It insists on a Hugging Face dataset, whose rows its collator pads and labels. A loader's batches are whole already, so
a stand-in takes the loader past the constructor, and the rest of the collator's work is done here, on the batch.
"""

import sys
from typing import Any

import torch
import transformers

from rowfeed._errors import warn

_IGNORED = -100
# A token has a label only where each of these that the batch has is true.
_MASKS = ("attention_mask", "completion_mask", "assistant_masks")
_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
_DATASET_SETTINGS = ("packing", "eval_packing", "padding_free", "completion_only_loss")
# A compiled model then sees few lengths of the boundaries.
_BOUNDARIES_MULTIPLE = 16


def is_sft(trainer: Any) -> bool:
    return isinstance(trainer, _trl_class("SFTTrainer"))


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
    if getattr(settings, "assistant_only_loss", False):
        raise ValueError(f"Leave out assistant_only_loss, since a Loader's batches have their own labels: {advice}")
    given = [name for name in _DATASET_SETTINGS if getattr(settings, name, False)]
    if ignored := given + ["formatting_func"] * (formatting_func is not None):
        warn(f"SFTTrainer does not apply {' or '.join(ignored)} to a Loader's batches: {advice}")


def model_arguments(trainer: Any) -> list[str]:
    """Return the keys that the model takes. `SFTTrainer` itself lists those that its collator takes."""
    own, trainer._signature_columns = trainer._signature_columns, None
    transformers.Trainer._set_signature_columns_if_needed(trainer)
    found, trainer._signature_columns = trainer._signature_columns, own
    return list(found)


def with_labels(batch: dict[str, Any]) -> dict[str, Any]:
    """Return the batch with int64 labels, which leave out padding and whatever its masks do."""
    if getattr(batch.get("input_ids"), "ndim", 0) != 2:
        raise ValueError(
            f"SFTTrainer needs batch['input_ids'] as [rows, tokens], among the keys {list(batch)}. Read a "
            "TokenDataset, or give columns= with Padded('input_ids', mask='attention_mask') and Padded('labels')."
        )
    ids = torch.as_tensor(batch["input_ids"]).long()
    labels = torch.as_tensor(batch.get("labels", ids)).long()
    for name in batch.keys() & _MASKS:
        labels = labels.masked_fill(torch.as_tensor(batch[name]) == 0, _IGNORED)
    if "valid" in batch:
        labels = labels.masked_fill(~torch.as_tensor(batch["valid"])[:, None], _IGNORED)
    return {**batch, "input_ids": ids, "labels": labels}


def with_boundaries(config: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """Tell the model where the documents of packed rows start, in every form that its layers may read.

    PyTorch's attention needs only `position_ids`. Flash attention ignores those in a batch of several rows, and
    recurrent and convolutional layers never read them.
    """
    if "position_ids" not in inputs or "attention_mask" in inputs:
        return inputs
    positions = torch.as_tensor(inputs["position_ids"])
    is_start = torch.ones_like(positions, dtype=torch.bool)  # [rows, tokens]
    is_start[:, 1:] = positions.diff() != 1
    inputs = {**inputs, "position_ids": positions, "labels": inputs["labels"].masked_fill(is_start, _IGNORED)}
    if set(getattr(config.get_text_config(), "layer_types", None) or ()) - _ATTENTION_LAYERS:
        # The kernels of such layers take documents only in a single row.
        inputs |= {name: inputs[name].reshape(1, -1) for name in ("input_ids", "labels", "position_ids")}
    starts = is_start.flatten().nonzero().flatten()
    ends = starts.new_full([_BOUNDARIES_MULTIPLE - len(starts) % _BOUNDARIES_MULTIPLE], positions.numel())
    boundaries = torch.cat([starts, ends]).int()
    longest = int(boundaries.diff().max())
    return inputs | {
        "cu_seq_lens_q": boundaries,
        "cu_seq_lens_k": boundaries,
        "max_length_q": longest,
        "max_length_k": longest,
        "seq_idx": (is_start.flatten().cumsum(0) - 1).int().view(inputs["input_ids"].shape),
    }
