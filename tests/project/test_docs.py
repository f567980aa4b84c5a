import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from manual import PAGES, check_output, script
from support import ROOT, run_python
from tokenizer_support import GPT2, SMOLLM, cached_folder

import rowfeed as rf


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if script(page)], ids=name_of)
def test_the_examples_print_what_the_page_shows(page, tmp_path):
    for name in GPT2, SMOLLM:
        if name in script(page):
            cached_folder(name)
    if "sample-data.md" in page.read_text():
        run_python(script(ROOT / "docs" / "topics" / "sample-data.md"), cwd=tmp_path, check=True)
    commands = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    ended = run_python(script(page), cwd=tmp_path, env=os.environ | {"PATH": commands, "OMP_NUM_THREADS": "1"})
    assert ended.returncode == 0, ended.stderr
    assert "RowfeedWarning" not in ended.stderr
    check_output(page, ended.stdout)


def test_the_reference_has_every_public_name():
    reference = "".join(page.read_text() for page in (ROOT / "docs" / "reference").glob("*.md"))
    modules = rf, rf.torch, rf.transformers, rf.ray, rf.tensorflow
    names = {f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    assert set(re.findall(r"^::: (rowfeed\.\S+)", reference, re.MULTILINE)) == names


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """In strict mode, a broken link or anchor fails the build, and so does a page that mkdocs.yml leaves out."""
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder]
    built = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    return folder


def test_the_site_fetches_nothing_from_elsewhere(site):
    pages = list(site.rglob("*.html"))
    assert len(pages) > len(PAGES)
    for page in pages:
        assert re.findall(r'<(?!a\b)\w+[^>]* (?:src|href)="(?:https?:)?//[^"]*', page.read_text()) == []
