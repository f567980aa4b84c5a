"""The code of the frozen jobs `code-1` and `code-2`, which have each version of its fingerprints. Do not edit it."""

import datetime
import re

_WORDS = {"one", "two"}
SINCE = datetime.date(2024, 1, 1)


class Scale:
    pattern = re.compile("[0-9]+")

    def __init__(self, factor):
        self.factor = factor

    def __call__(self, batch):
        return {"id": batch["id"] * self.factor + len(_WORDS), "text": [f"{SINCE}" for _ in batch["id"]]}
