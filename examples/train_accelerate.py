"""Train and validate with Accelerate.

torchrun --nproc-per-node 2 examples/train_accelerate.py
"""

import common
import torch
from accelerate import Accelerator, PartialState
from torch.nn.functional import binary_cross_entropy_with_logits

import rowfeed as rf


def main():
    options = common.parse_options(__doc__, "accelerate")
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    model = common.make_model()
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=0.01))

    # A loader shards itself and moves its own batches, so prepare() has nothing to add to it.
    training, validation = rf.ParquetDataset(options.data).split(0.2, seed=0)
    settings = {"batch_size": options.batch_size, "columns": common.COLUMNS, "device": accelerator.device}
    train_loader = rf.Loader(training, shuffle=True, **settings)
    # gather() needs batches of one size on all ranks.
    validation_loader = rf.Loader(validation, tail="pad", **settings)

    accelerator.register_for_checkpointing(train_loader)
    if finished := sorted(options.output.glob("step-*")):
        accelerator.load_state(finished[-1])
    step = int(finished[-1].name.removeprefix("step-")) if finished else 0

    for epoch in range(train_loader.epoch, options.epochs):
        for batch in train_loader:
            optimizer.zero_grad()
            accelerator.backward(binary_cross_entropy_with_logits(model(batch["dense"]), batch["label"]))
            optimizer.step()
            step += 1
            if step % options.save_every == 0 or train_loader.epoch == options.epochs:
                save(accelerator, options.output / f"step-{step:08}")
        accelerator.print(f"epoch {epoch}: accuracy {accuracy(accelerator, model, validation_loader):.3f}")


def save(accelerator, folder):
    accelerator.save_state(folder.with_name("unfinished"))
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        folder.with_name("unfinished").rename(folder)


@torch.no_grad()
def accuracy(accelerator, model, loader):
    results = []
    for batch in loader:
        correct, valid = accelerator.gather(((model(batch["dense"]) > 0) == batch["label"], batch["valid"]))
        results.append(correct[valid])
    return torch.cat(results).float().mean().item()


if __name__ == "__main__":
    main()
    # After the model is freed: if that held the last reference to a gloo group, torch could deadlock.
    PartialState().destroy_process_group()
