import pytest
from text_support import read_table

import rowfeed as rf


@pytest.fixture(scope="module")
def chatml():
    # Imported here, since the other tests of this folder do not need TRL.
    from chat_support import family

    return family("smollm2")


@pytest.fixture
def run_chats(tmp_path, chatml):
    """Returns the rows that `tokenize_chat` writes."""

    def run(source, tokenizer=chatml, **options):
        defaults = {"backend": "tokenizers", "overwrite": True, "progress": False}
        rf.tokenize_chat(source, tmp_path / "out", tokenizer, **{**defaults, **options})
        return read_table(tmp_path / "out").to_pylist()

    return run
