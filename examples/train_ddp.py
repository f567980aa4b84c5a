"""Train with DistributedDataParallel. Kill it and run it again, on any number of ranks: it goes on.

torchrun --nproc-per-node 2 examples/train_ddp.py
"""

import common
import torch
import torch.distributed as dist
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.parallel import DistributedDataParallel

import rowfeed as rf


def main():
    options = common.parse_options(__doc__, "ddp")
    device = common.join_ranks()
    model = DistributedDataParallel(common.make_model().to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    # No sampler: the loader takes its rank from torch.distributed, and gives all ranks equal steps.
    loader = rf.Loader(options.data, options.batch_size, columns=common.COLUMNS, shuffle=True, device=device)

    parts, path = {"model": model.module, "optimizer": optimizer, "loader": loader}, options.output / "checkpoint.pt"
    if path.exists():
        for name, state in torch.load(path, map_location="cpu").items():
            parts[name].load_state_dict(state)

    for epoch in range(loader.epoch, options.epochs):
        for step, batch in enumerate(loader, 1):
            loss = binary_cross_entropy_with_logits(model(batch["dense"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % options.save_every == 0:
                save(parts, path)
        save(parts, path)
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {loss.item():.3f}")


def save(parts, path):
    # The loader's state is the same on every rank, so one saves it.
    if dist.get_rank() == 0:
        torch.save({name: part.state_dict() for name, part in parts.items()}, path.with_suffix(".tmp"))
        path.with_suffix(".tmp").replace(path)


if __name__ == "__main__":
    main()
    # After the model is freed: if that held the last reference to a gloo group, torch could deadlock.
    dist.destroy_process_group()
