"""Runs a page of the manual as a reader would, and compares what it prints with what the page shows.

| A block marked         | Is                                                                  |
| python                 | run, as one script with the page's other such blocks                |
| python title="name.py" | saved under that name, like any other block with a title            |
| console                | run where a line starts with `$`; its other lines must be printed   |
| output                 | what the page's code must print                                     |
| anything else          | left alone                                                          |

In what must be printed, `...` stands for any text.
"""

import re

from support import ROOT

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page):
    return re.findall(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', page.read_text(), re.MULTILINE | re.DOTALL)


def script(page):
    parts = []
    for kind, title, text in blocks(page):
        if title:
            parts.append(f"__import__('pathlib').Path({title!r}).write_text({text!r})")
        elif kind == "python":
            parts.append(text)
        elif kind == "console":
            for command in re.findall(r"^\$ (.*)", text, re.MULTILINE):
                parts.append("__import__('sys').stdout.flush()")
                parts.append(f"__import__('subprocess').run({command!r}, shell=True, check=True)")
    return "\n".join(parts)


def check_output(page, printed):
    """Each output that the page shows must be whole lines of `printed`, in the page's order."""
    start = 0
    for kind, _, text in blocks(page):
        for shown in re.split(r"^\$ .*\n", text, flags=re.MULTILINE) if kind in ("output", "console") else ():
            pattern = re.compile("^" + ".*?".join(map(re.escape, shown.split("..."))), re.MULTILINE | re.DOTALL)
            found = pattern.search(printed, start)
            assert found, f"{page.name} shows\n{shown}\nbut from there on it prints\n{printed[start:]}"
            start = found.end()
