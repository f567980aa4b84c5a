"""Imported once by the process that ranks are forked from, since imports take longer than all the training."""

import importlib
from contextlib import suppress

for name in (
    "jax",
    "lightning",
    "rowfeed.transformers",
    "transformers.trainer",
    "transformers.models.bert.modeling_bert",
):
    with suppress(ImportError):
        importlib.import_module(name)
