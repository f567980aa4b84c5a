"""The code of the frozen job `code-3`, which reads a file and a variable. Do not edit it."""

import os
import pathlib


def shifted(batch):
    size = len(pathlib.Path(__file__).with_name("ids.parquet").read_bytes())
    return {"id": batch["id"] + size + int(os.environ["OFFSET"])}
