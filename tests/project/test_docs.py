import re
import subprocess
import sys

import pytest
from manual import PAGES, examples, write_clicks
from support import ROOT, run_python
from tokenizer_support import GPT2, cached_folder


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=name_of)
def test_the_examples_run(page, tmp_path):
    if GPT2 in examples(page):
        cached_folder(GPT2)
    if page.parent.name != "guides":
        write_clicks(tmp_path)
    ended = run_python(examples(page), cwd=tmp_path)
    assert ended.returncode == 0, ended.stderr
    assert "RowfeedWarning" not in ended.stderr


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
