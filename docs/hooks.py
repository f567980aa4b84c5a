"""Makes the parts of the site that are not written under docs/: the front page, the examples and the commands' help.

The pages link to one another as files, so that they can also be read in the repository.
"""

import contextlib
import io
import os
import re
from pathlib import Path
from unittest import mock

import griffe
from mkdocs.structure.files import File, InclusionLevel

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    readme = (ROOT / "README.md").read_text().replace("](docs/", "](")
    files.append(File.generated(config, "index.md", content=readme))
    for path in sorted((ROOT / "examples").glob("*.py")):
        page = f"---\nsearch:\n  exclude: true\n---\n# examples/{path.name}\n\n````python\n{path.read_text()}````\n"
        name = f"examples/{path.stem}.md"
        files.append(File.generated(config, name, content=page, inclusion=InclusionLevel.NOT_IN_NAV))


def on_page_markdown(markdown, page, **_):
    # In the site, the examples lie among the pages, and not beside their folder.
    markdown = re.sub(r"\]\((?:\.\./)?((?:\.\./)*examples/\w+)\.py\)", r"](\1.md)", markdown)
    return re.sub(r"^::: rowfeed ([a-z]+) --help$", lambda match: command_help(match[1]), markdown, flags=re.MULTILINE)


def command_help(command):
    from rowfeed._cli.main import main

    terminal = mock.patch.dict(os.environ, COLUMNS="88", NO_COLOR="1")
    with terminal, contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main([command, "--help"])
    if not output.getvalue():
        raise ValueError(f"rowfeed has no command {command!r}.")
    return f"```text\n{output.getvalue()}```"


class WithoutAnnotations(griffe.Extension):
    """Leaves out the arguments' annotations, which name private aliases. The docstrings say what each one takes."""

    def on_function(self, *, func, **_):
        for parameter in func.parameters:
            parameter.annotation = None
