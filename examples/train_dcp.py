"""Train by steps, not epochs, and save with torch.distributed.checkpoint.

torchrun --nproc-per-node 2 examples/train_dcp.py
"""

import common
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.parallel import DistributedDataParallel

import rowfeed as rf


def main():
    options = common.parse_options(__doc__, "dcp")
    device = common.join_ranks()
    model = DistributedDataParallel(common.make_model().to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    loader = rf.Loader(options.data, options.batch_size, columns=common.COLUMNS, shuffle=True, device=device)
    last_step, done = options.epochs * len(loader), 0

    def checkpoint(step):
        weights, moments = get_state_dict(model, optimizer)
        # dcp calls the loader's state_dict and load_state_dict itself.
        return {"model": weights, "optimizer": moments, "loader": loader, "step": step}

    # dcp writes .metadata last, so a folder without it was interrupted.
    if finished := sorted(options.output.glob("step-*/.metadata")):
        state = checkpoint(0)
        dcp.load(state, checkpoint_id=finished[-1].parent)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        done = state["step"]

    # steps() runs on across epochs, with a new shuffle in each.
    for step, batch in enumerate(loader.steps(max(0, last_step - done)), done + 1):
        loss = binary_cross_entropy_with_logits(model(batch["dense"]), batch["label"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % options.save_every == 0 or step == last_step:
            dcp.save(checkpoint(step), checkpoint_id=options.output / f"step-{step:08}")
            if dist.get_rank() == 0:
                print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
    # After the model is freed: if that held the last reference to a gloo group, torch could deadlock.
    dist.destroy_process_group()
