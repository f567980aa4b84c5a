"""Fine-tune a language model on a file of chats with TRL's SFTTrainer, and show the held-out loss before and after.

python examples/fine_tune.py                 # a tiny, untrained model of the same kind: seconds on a CPU
python examples/fine_tune.py --pretrained    # the model's real weights
torchrun --nproc-per-node 2 examples/fine_tune.py --chats chats.jsonl --pretrained --seq-len 2048

Run it again to resume, on any number of ranks.
"""

import argparse
import json
from pathlib import Path

import torch
import transformers
import trl
from accelerate import PartialState

import rowfeed as rf
from rowfeed.transformers import TrainerMixin

TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}


class Trainer(TrainerMixin, trl.SFTTrainer):
    pass


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--chats", help="JSON Lines or Parquet with `messages` (default: write a small sample)")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub name or a folder")
    parser.add_argument("--pretrained", action="store_true", help="start from the model's weights")
    parser.add_argument("--output", type=Path, default=Path("example-output", "fine-tune"))
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--seq-len", type=int, default=128, help="tokens in a row")
    parser.add_argument("--batch-size", type=int, default=2, help="rows per rank and step")
    return parser.parse_args()


def sample_chats(path):
    """Write sums and their answers, unless that was done before."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        pairs = [(f"What is {a} plus {b}?", f"The sum is {a + b}.") for a in range(8) for b in range(8)]
        chats = [[{"role": "user", "content": ask}, {"role": "assistant", "content": say}] for ask, say in pairs]
        path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return path


def load_model(name, pretrained):
    if pretrained:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    transformers.set_seed(0)
    config = transformers.AutoConfig.from_pretrained(name, **TINY)
    return transformers.AutoModelForCausalLM.from_config(config, dtype="float32")


def main():
    options, on_gpu = parse_options(), torch.cuda.is_available()
    settings = trl.SFTConfig(
        str(options.output),
        num_train_epochs=options.epochs,
        learning_rate=1e-4 if options.pretrained else 2e-2,
        eval_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=2,
        use_cpu=not on_gpu,
        bf16=on_gpu and torch.cuda.is_bf16_supported(),
        report_to="none",
    )
    # The first rank tokenizes. The others, and any later run, find the job done.
    with settings.main_process_first(local=False):
        chats = options.chats or sample_chats(options.output / "chats.jsonl")
        rf.tokenize_chat(chats, options.output / "tokens", options.model)
    train, held_out = rf.TokenDataset(options.output / "tokens", options.seq_len, pack="whole").split(0.1, seed=0)
    trainer = Trainer(
        load_model(options.model, options.pretrained),
        settings,
        train_dataset=rf.Loader(train, options.batch_size, shuffle=True, tail="pad"),
        eval_dataset=rf.Loader(held_out, options.batch_size, tail="pad"),
    )
    before = trainer.evaluate()["eval_loss"]
    # Trainer writes trainer_state.json last, so a checkpoint without it was interrupted.
    finished = [path.parent for path in options.output.glob("checkpoint-*/trainer_state.json")]
    trainer.train(max(finished, key=lambda path: int(path.name.removeprefix("checkpoint-")), default=None))
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model(options.output / "model")
    if trainer.is_world_process_zero():
        print(f"held-out loss: {before:.3f} before, {after:.3f} after")


if __name__ == "__main__":
    main()
    # After the model is freed: if that held the last reference to a gloo group, torch could deadlock.
    PartialState().destroy_process_group()
