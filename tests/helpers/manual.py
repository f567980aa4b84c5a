"""The manual's examples, and the data that they read."""

import re

import numpy as np
from support import ROOT, write

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def examples(page):
    """A page's blocks of `python`, as one script. Those marked `py` need things that a test does not have."""
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))


def write_clicks(folder):
    rng = np.random.default_rng(0)
    for part in range(2):
        columns = {"label": rng.integers(2, size=3000, dtype=np.int32)}
        columns |= {f"d{number}": rng.random(3000, np.float32) for number in range(13)}
        columns |= {f"c{number}": rng.integers(100, size=3000, dtype=np.int32) for number in range(26)}
        path = folder / "data" / "clicks" / f"part-{part}.parquet"
        write(path, columns | {"id": np.arange(3000) + 3000 * part}, row_group_size=500)
