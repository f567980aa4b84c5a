import re

import pytest
from manual import PAGES, examples, write_clicks
from support import ROOT, run_python
from tokenizer_support import GPT2, cached_folder

import rowfeed as rf


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path):
    if GPT2 in examples(page):
        cached_folder(GPT2)
    write_clicks(tmp_path)
    ended = run_python(examples(page), cwd=tmp_path)
    assert ended.returncode == 0, ended.stderr
    assert "RowfeedWarning" not in ended.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page_and_the_reference_every_name():
    readme, reference = (ROOT / "README.md").read_text(), (ROOT / "docs" / "api.md").read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
    assert [name for name in rf.__all__ if f"`{name}`" not in reference] == []
