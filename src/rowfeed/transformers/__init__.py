"""Lets Hugging Face's `Trainer` and TRL's `SFTTrainer` train and evaluate on a `Loader`."""

from rowfeed._loader.outputs import framework as _framework

_framework("transformers", "rowfeed.transformers")
_framework("accelerate", "rowfeed.transformers")

from rowfeed.transformers._mixin import TrainerMixin  # noqa: E402

__all__ = ["TrainerMixin"]
