"""Messages, and tokenizers for the real templates that TRL ships."""

import importlib.util
import re
from itertools import groupby
from pathlib import Path

from tokenizer_support import END, START, tiny_tokenizer
from transformers import PreTrainedTokenizerFast

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
CHATML = (TEMPLATES / "smollm2.jinja").read_text()


def user(content):
    return {"role": "user", "content": content}


def system(content):
    return {"role": "system", "content": content}


def assistant(content, **others):
    return {"role": "assistant", "content": content, **others}


def call(**arguments):
    return assistant("", tool_calls=[{"type": "function", "function": {"name": "look", "arguments": arguments}}])


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def tool(**types):
    properties = {name: {"type": kind, "description": f'The "{name}"\né'} for name, kind in types.items()}
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": "look", "description": "Looks <up> é", "parameters": parameters}}


def tokenizer_for(template):
    """A byte-level tokenizer that adds a start token, and has the template's markers as special tokens."""
    tokenizer = tiny_tokenizer(start_token=True)
    tokenizer.add_special_tokens(sorted(set(re.findall(r"<\|\w+\|>|<\w+_of_turn>|\[/?INST\]", template))))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=START, eos_token=END, chat_template=template)


def family(name):
    return tokenizer_for((TEMPLATES / f"{name}.jinja").read_text())


def learned(row, tokenizer):
    """The text of each run of labels."""
    assert all(label in (-100, token) for token, label in zip(row["input_ids"], row["labels"], strict=True))
    return [tokenizer.decode(list(ids)) for has_label, ids in groupby(row["labels"], (-100).__ne__) if has_label]
