"""From raw text to a falling loss, on a tiny Hugging Face language model.

    python examples/language_model.py
    python examples/language_model.py --text books/ --column book_text --tokenizer openai-community/gpt2

With no arguments it downloads nothing: it learns a small vocabulary, and then the text of Python's own help.
"""

import argparse
import tempfile
from pydoc_data.topics import topics

import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

import rowfeed as rf

STEPS_PER_REPORT = 10


def small_tokenizer(texts):
    learner = ByteLevelBPETokenizer()
    learner.train_from_iterator(texts, vocab_size=1024, special_tokens=["</s>"], show_progress=False)
    with tempfile.TemporaryDirectory() as folder:
        learner.save(f"{folder}/tokenizer.json")
        return PreTrainedTokenizerFast(tokenizer_file=f"{folder}/tokenizer.json", eos_token="</s>")


def tiny_model(vocab_size):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    # With no cache and no attention mask, position_ids keep a row's documents from attending to each other.
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocab_size, use_cache=False, **sizes))


def train(model, loader, steps):
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    for step, batch in enumerate(loader.steps(steps), 1):
        loss = model(**batch).loss  # the batch is input_ids, labels and position_ids
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step % STEPS_PER_REPORT == 0 or step == steps:
            print(f"step {step}: loss {sum(losses) / len(losses):.3f}")
            losses.clear()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--text", help="Parquet, JSON Lines or text files")
    parser.add_argument("--column", default="text")
    parser.add_argument("--tokenizer", help="a Hub name or a folder")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()

    help_texts = list(topics.values())
    tokenizer = AutoTokenizer.from_pretrained(options.tokenizer) if options.tokenizer else small_tokenizer(help_texts)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        rf.tokenize(options.text or help_texts, folder, tokenizer, column=options.column)
        dataset = rf.TokenDataset(folder, seq_len=64)
        print(dataset)
        with rf.Loader(dataset, batch_size=8, shuffle=True) as loader:
            train(tiny_model(len(tokenizer)), loader, options.steps)


if __name__ == "__main__":
    main()
