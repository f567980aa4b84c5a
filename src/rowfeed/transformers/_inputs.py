"""Does to a loader's batch what a Trainer's collator does to the rows of other datasets."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rowfeed._loader.internals import Internals
from rowfeed._loader.loader import Loader
from rowfeed._tokens.columns import LOSS_MASKS
from rowfeed.transformers import _trl as trl
from rowfeed.transformers._documents import (
    BOUNDARY_KEYS,
    DocumentSeparator,
    Inputs,
    predicts_next_tokens,
    pretrained_part,
)

IGNORED = -100


class InputsMaker:
    """Turns a batch into a model's arguments, in two steps. `purpose` is "Training" or "Evaluation"."""

    def __init__(self, trainer: Any, loader: Loader, purpose: str) -> None:
        self._loader, self._is_sft = Internals(loader), trl.is_sft(trainer)
        self._padded, model = self._loader.padded_keys, pretrained_part(trainer.model)
        self._is_causal = self._is_sft or predicts_next_tokens(trainer)
        self._has_decoder = model is not None and model.config.is_encoder_decoder
        self._shifts = self._is_causal and (self._is_sft or trainer.compute_loss_func is None)
        self._needs_positions = trainer.get_sp_size() > 1
        self._wanted = trl.model_arguments(trainer) if trainer.args.remove_unused_columns else None
        takes_valid = self._wanted is None or "valid" in self._wanted
        self._must_mask_tail = self._loader.pads and purpose == "Training" and not takes_valid
        self._separator = None
        if model is not None and (self._is_causal or self._loader.packs):
            self._separator = DocumentSeparator(trainer, self._loader.packs)
            if self._loader.packs and "position_ids" in self._loader.has_fixed_shape:
                self._separator.check_parallelism(self._loader.batch_rows)

    def by_row(self, batch: Any) -> Inputs:
        """Return the inputs with their labels. Each of their tensors has a value for each row."""
        if not isinstance(batch, Mapping):
            raise TypeError(f"Trainer needs each batch as a dict of tensors, not a {type(batch).__name__}.")
        inputs = dict(batch)
        if "label" in inputs and "labels" not in inputs:
            inputs["labels"] = inputs.pop("label")
        if "attention_mask" not in inputs and (mask := self._mask_key("input_ids")) in inputs and self._separator:
            inputs["attention_mask"] = inputs[mask]
        if self._is_sft:
            inputs = trl.with_labels(inputs)
        if self._separator or "labels" in self._padded:
            inputs = {name: _as_tensor(name, value) for name, value in inputs.items()}
        if self._labels_are_tokens(inputs):
            inputs["labels"] = self._masked_labels(inputs)
        elif self._must_mask_tail and not self._loader.packs:
            raise ValueError("The model takes no `valid`, so it would train on padding. Use tail='short' or 'drop'.")
        wanted = inputs.keys() if self._wanted is None else set(self._wanted)
        if self._separator:
            if "position_ids" not in inputs and (given := sorted(inputs.keys() & {"seq_lengths", *BOUNDARY_KEYS})):
                raise ValueError(f"Documents are kept apart by position_ids, so give those in place of {given[0]}.")
            wanted = {*wanted, "position_ids"} - {*BOUNDARY_KEYS}
        return {name: value for name, value in inputs.items() if name in wanted}

    def finish(self, inputs: Inputs) -> Inputs:
        """Add what describes the batch as a whole."""
        if self._needs_positions and "input_ids" in inputs and "position_ids" not in inputs:
            rows, tokens = inputs["input_ids"].shape
            return inputs | {"position_ids": torch.arange(tokens).repeat(rows, 1)}
        if self._is_sft and not inputs.keys() & {"attention_mask", "position_ids"}:
            # SFTTrainer counts tokens by one of the two.
            return inputs | {"attention_mask": torch.ones_like(inputs["input_ids"])}
        return self._separator(inputs) if self._separator else inputs

    def rows_with_a_loss(self, inputs: Inputs, rows: int) -> int:
        """Return how many of the `rows` real rows have something to predict."""
        if not (rows and self._labels_are_tokens(inputs)):
            return rows
        return int((inputs["labels"][:, 1 if self._shifts else 0 :] != IGNORED).any(1).sum())

    def _labels_are_tokens(self, inputs: Inputs) -> bool:
        labels: Any = inputs.get("labels")
        is_integer_matrix = torch.is_tensor(labels) and labels.ndim == 2 and labels.dtype == torch.int64
        return is_integer_matrix and (self._is_causal or "labels" in self._padded)

    def _mask_key(self, key: str) -> str:
        spec = self._padded.get(key)
        return spec.mask if spec and isinstance(spec.mask, str) else f"{key}_mask"

    def _masked_labels(self, inputs: Inputs) -> Any:
        """Return the labels without those of padding, of what a mask leaves out, and of a document's first token."""
        if self._shifts and self._loader.shifts_labels:
            raise ValueError("The model shifts the labels itself. Leave shift=True out of the TokenDataset.")
        labels, spec = inputs["labels"], self._padded.get("labels")
        padding = {self._mask_key("labels")}
        if not self._has_decoder:
            padding |= {"attention_mask", self._mask_key("input_ids")}
        masks = {
            name: inputs[name]
            for name in inputs.keys() & {*padding, *LOSS_MASKS}
            if getattr(inputs[name], "shape", None) == labels.shape
        }
        if unfit := sorted((inputs.keys() & LOSS_MASKS) - masks.keys()):
            raise ValueError(f"{unfit[0]} must have the shape of the labels. Give both Padded with the same options.")
        if spec and spec.value != IGNORED and not masks.keys() & padding and not self._loader.has_transform:
            raise ValueError(f"The labels' padding would be learned. Give Padded({spec.name!r}, value=-100).")
        for mask in masks.values():
            labels = labels.masked_fill(mask == 0, IGNORED)
        if self._loader.pads and "valid" in inputs:
            labels = labels.masked_fill(~inputs["valid"][:, None], IGNORED)
        if self._shifts and getattr(inputs.get("position_ids"), "shape", None) == labels.shape:
            labels = labels.masked_fill(inputs["position_ids"] == 0, IGNORED)
        return labels


def _as_tensor(name: str, value: Any) -> Any:
    """Embeddings and losses need int64, whatever width the files have."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        value = torch.as_tensor(value)
    if name in ("input_ids", "labels", "position_ids") and torch.is_tensor(value) and not value.is_floating_point():
        return value.long()
    return value
