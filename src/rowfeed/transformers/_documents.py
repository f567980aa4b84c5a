"""Keeps the documents of packed rows apart in a model, and finds out whether the model lets it.

No list of architectures would stay right, and the answer also depends on the kernels that are installed. So the model
itself is tried: if a document's outputs change with the document before it, the two are not apart.
"""

import inspect
from typing import Any

import torch
import transformers
from accelerate.utils import send_to_device

from rowfeed._runtime.caching import cached_property

Inputs = dict[str, Any]

BOUNDARY_KEYS = ("cu_seqlens", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
# A compiled model then sees few lengths of the boundaries.
_BOUNDARIES_MULTIPLE = 16
_TRIAL_TOKENS = 8  # in each of a trial row's two documents
# Rounding alone moves the logits by less than these shares of their size.
_FLOAT32_ROUNDING, _HALF_ROUNDING = 1e-5, 0.05
_REPAIR = (
    "Give each document a row of its own: Loader(files, columns=[Padded('input_ids', mask='attention_mask'), "
    "Padded('labels')]). Or, to let documents see those before them, leave position_ids out of the loader's columns=."
)


def pretrained_part(model: Any) -> Any:
    """Return the model of transformers that this is or wraps, or None."""
    return next((each for each in model.modules() if isinstance(each, transformers.PreTrainedModel)), None)


def predicts_next_tokens(trainer: Any) -> bool:
    """Whether the model is a causal language model, whose loss shifts the labels itself."""
    model = pretrained_part(trainer.model)
    if model is None or model.config.is_encoder_decoder:
        return False
    return bool(model.can_generate() or getattr(trainer, "_loss_shifts_labels", False))


class DocumentSeparator:
    """Tells a model of transformers where documents start, in every form that its layers may read.

    PyTorch's attention needs `position_ids`, and neither a cache nor a mask. Flash attention ignores the positions in a
    batch of several rows, and recurrent and convolutional layers never read them.
    """

    def __init__(self, trainer: Any, always_packed: bool) -> None:
        self._trainer, self._always_packed = trainer, always_packed
        self._model = pretrained_part(trainer.model)
        layers = getattr(self._model.config.get_text_config(), "layer_types", None) or ()
        self._only_attends = set(layers) <= _ATTENTION_LAYERS
        self._cuts_rows = trainer.get_cp_size() > 1 or trainer.get_sp_size() > 1
        called = trainer.model.get_base_model() if hasattr(trainer.model, "get_base_model") else trainer.model
        self._parameters = inspect.signature(called.forward).parameters

    def __call__(self, inputs: Inputs) -> Inputs:
        if getattr(inputs.get("position_ids"), "ndim", 0) != 2:
            return inputs
        # All ranks try the model together, whatever their rows hold, since it may exchange data among them.
        leak = None if self._cuts_rows else self._leak
        if not (self._always_packed or _has_several_documents(inputs)):
            return self._accepted(inputs)
        if leak:
            raise ValueError(f"{type(self._model).__name__} cannot keep packed documents apart: {leak} {_REPAIR}")
        self.check_parallelism(len(inputs["position_ids"]))
        return self._separated(inputs)

    def check_parallelism(self, rows: int) -> None:
        """Refuse to pack where rows are cut among ranks and their boundaries are lost."""
        if self._trainer.get_cp_size() > 1:
            raise ValueError(f"Context parallelism drops the mask that keeps packed documents apart. {_REPAIR}")
        is_flash = "flash" in str(self._model.config._attn_implementation)
        if self._cuts_rows and not (is_flash and rows == 1 and self._only_attends):
            raise ValueError(
                "Sequence parallelism keeps packed documents apart only with one row in a batch, and in a model whose "
                f"layers all use flash attention. {_REPAIR}"
            )

    def _separated(self, inputs: Inputs) -> Inputs:
        inputs = {name: value for name, value in inputs.items() if name != "attention_mask"}
        if self._cuts_rows:
            # Only what has a value for each token can be cut with the row.
            return inputs | {"use_cache": False}
        is_start = torch.ones_like(inputs["position_ids"], dtype=torch.bool)  # [rows, tokens]
        is_start[:, 1:] = inputs["position_ids"].diff() != 1
        if not self._only_attends:
            # The kernels of such layers take documents only in a single row.
            by_token = [name for name, value in inputs.items() if getattr(value, "shape", None) == is_start.shape]
            inputs |= {name: inputs[name].reshape(1, -1) for name in by_token}
        starts = is_start.flatten().nonzero().flatten()
        ends = starts.new_full([_BOUNDARIES_MULTIPLE - len(starts) % _BOUNDARIES_MULTIPLE], is_start.numel())
        boundaries = torch.cat([starts, ends]).int()
        longest = int(boundaries.diff().max())
        inputs |= {
            "cu_seq_lens_q": boundaries,
            "cu_seq_lens_k": boundaries,
            "max_length_q": longest,
            "max_length_k": longest,
            "seq_idx": (is_start.flatten().cumsum(0) - 1).int().view(inputs["position_ids"].shape),
            "use_cache": False,
        }
        return self._accepted(inputs)

    def _accepted(self, inputs: Inputs) -> Inputs:
        if any(each.kind is each.VAR_KEYWORD for each in self._parameters.values()):
            return inputs
        ours = ("position_ids", "seq_idx", "use_cache", *BOUNDARY_KEYS)
        return {name: value for name, value in inputs.items() if name in self._parameters or name not in ours}

    @cached_property
    def _leak(self) -> str | None:
        """How the model fails to keep documents apart, if it does."""
        try:
            logits = self._trial()
        except ValueError as error:
            return f"it refuses their boundaries. {error}"
        if logits is None:
            return None
        distances = (logits[:, None] - logits).abs().mean(-1) / logits.abs().mean()  # [rows, rows]
        effect, noise = distances[0::2, 1::2].min().item(), max(distances[0, 2].item(), distances[1, 3].item())
        trainer = self._trainer
        is_float32 = self._model.dtype.itemsize >= 4 and trainer.accelerator.mixed_precision == "no"
        rounding = 0 if is_float32 and not trainer.args.tf32 else min(4 * noise, _HALF_ROUNDING)
        if effect > max(rounding, _FLOAT32_ROUNDING):
            return "in a trial, a document's logits changed with the document before it."
        return None

    def _trial(self) -> Any:
        """Return [4, values]: one document's logits after each of two others, twice. None if the model gives none."""
        vocabulary = self._model.config.get_text_config().vocab_size
        tokens = torch.arange(_TRIAL_TOKENS)
        # Special tokens lie at the ends of a vocabulary.
        rows = torch.stack([torch.cat([tokens + row % 2, tokens + 2]) for row in range(4)])
        ids = (rows + vocabulary // 2) % vocabulary
        inputs = self._separated({"input_ids": ids, "position_ids": tokens.repeat(4, 2)})
        required = [each for each in self._parameters.values() if each.kind is each.POSITIONAL_OR_KEYWORD]
        if any(each.default is each.empty and each.name not in inputs for each in required):
            return None
        model, was_training = self._trainer.model_wrapped, self._trainer.model.training
        model.eval()
        try:
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                outputs = model(**send_to_device(inputs, self._trainer.args.device))
        finally:
            model.train(was_training)
        logits: Any = outputs.get("logits") if isinstance(outputs, dict) else outputs[0]
        if getattr(logits, "ndim", 0) != 3:
            return None
        return logits.reshape(4, -1, logits.shape[-1])[:, -_TRIAL_TOKENS:].flatten(1).float()


def _has_several_documents(inputs: Inputs) -> bool:
    positions = inputs["position_ids"]
    if (mask := inputs.get("attention_mask")) is None:
        return bool((positions.diff() != 1).any())
    # A mask of more dimensions says itself what attends to what.
    return bool(mask.ndim == 2 and ((positions[:, 1:] == 0) & (mask[:, 1:] != 0) & (mask[:, :-1] != 0)).any())
