"""Puts the files of the tokenizers that tests use in the Hugging Face cache. Tests themselves run offline."""

import os
import sys

NAMES = (
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-bert/bert-base-uncased",
    "google-t5/t5-small",
)
# A model's config.json tells transformers which tokenizer class to build.
FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "config.json")


def fetch(name):
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    for file in FILES:
        try:
            hf_hub_download(name, file)
        except EntryNotFoundError:
            if file == "tokenizer.json":
                raise


def main():
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    for name in NAMES:
        try:
            fetch(name)
        except Exception as error:
            print(f"{name} could not be fetched, so its tests will be skipped: {error}", file=sys.stderr)


if __name__ == "__main__":
    main()
