"""Loads a chat model's tokenizer, and finds its templates and the special tokens that they may name."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rowfeed._errors import printable
from rowfeed._text.definition import SETTINGS_FILES, TOKENIZER_FILE, find_file


@dataclass(frozen=True)
class TemplateSource:
    default: str
    with_tools: str  # a few models have another template for conversations with tools
    special_tokens: Mapping[str, str]


def load_chat_tokenizer(spec: Any) -> Any:
    """Return the transformers tokenizer for a Hub name or a folder, and any other tokenizer as it is.

    transformers does not always follow tokenizer.json. For SmolLM2 it leaves out the rule that splits off digits,
    so the ids of a numbered list differ. A model must be trained on the ids that it will be prompted with.
    """
    if not isinstance(spec, str | os.PathLike):
        return spec
    path = find_file(spec)
    if path.name != TOKENIZER_FILE or not path.with_name(SETTINGS_FILES[0]).exists():
        return spec
    try:
        from transformers import AutoTokenizer
    except ImportError as error:
        raise ImportError(
            "tokenize_chat loads a model's tokenizer with transformers. Install it with: pip install 'rowfeed[chat]'"
        ) from error
    is_local = Path(spec).expanduser().exists()
    name = os.fspath(path.parent if is_local else spec)
    # A cached copy wins, so that a rerun has the same tokenizer. It may lack the template's own file, though.
    tokenizer = AutoTokenizer.from_pretrained(name, local_files_only=True, trust_remote_code=False)
    if tokenizer.chat_template or is_local:
        return tokenizer
    return AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def find_templates(tokenizer: Any, template: str | os.PathLike[str] | None) -> TemplateSource:
    """Return the tokenizer's own templates, or `template`: Jinja text, a file of it, or the name of one of them."""
    if not isinstance(template, str | os.PathLike | None):
        raise TypeError(f"template must be Jinja text or the path of a file that holds it, not {template!r:.80}.")
    own = getattr(tokenizer, "chat_template", None) or {}
    own = {"default": own} if isinstance(own, str) else own
    tokens = dict(getattr(tokenizer, "special_tokens_map", {}))
    if template is not None:
        chosen = own.get(os.fspath(template)) or _given(template)
        return TemplateSource(chosen, chosen, tokens)
    if "default" not in own:
        others = f", only {printable(', '.join(own))}" if own else ""
        raise ValueError(
            f"The tokenizer has no default chat template{others}. Use the tokenizer of the model's chat or instruct "
            "version, or pass template= (--template): Jinja text, or a file that holds it."
        )
    return TemplateSource(own["default"], own.get("tool_use", own["default"]), tokens)


def _given(template: str | os.PathLike[str]) -> str:
    if isinstance(template, str) and ("{{" in template or "{%" in template):
        return template
    path = Path(template).expanduser()
    if not os.path.isfile(path):
        raise FileNotFoundError(f"template={os.fspath(template)[:200]!r} is neither Jinja text nor a file.")
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"The chat template {printable(str(path))} is not UTF-8 text. Save it as UTF-8.") from None
