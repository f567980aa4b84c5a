"""Train with Ray Train on two workers. When one fails, Ray restarts them and they go on from the last checkpoint.

python examples/train_ray.py
"""

import tempfile
from pathlib import Path

import common
import ray.train
import ray.train.torch
import torch
from torch.nn.functional import binary_cross_entropy_with_logits

import rowfeed as rf


def train(options):
    model = common.make_model()
    parallel_model = ray.train.torch.prepare_model(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    # Each worker reads its own share straight from the files. Ray has set up torch.distributed, which has the rank.
    device = ray.train.torch.get_device()
    loader = rf.Loader(options["data"], options["batch_size"], columns=common.COLUMNS, shuffle=True, device=device)

    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            for name, state in torch.load(Path(folder, "checkpoint.pt"), map_location="cpu").items():
                parts[name].load_state_dict(state)

    for epoch in range(loader.epoch, options["epochs"]):
        for step, batch in enumerate(loader, 1):
            loss = binary_cross_entropy_with_logits(parallel_model(batch["dense"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            # An epoch's last batch has advanced loader.epoch.
            if step % options["save_every"] == 0 or loader.epoch > epoch:
                report({"epoch": epoch, "loss": loss.item()}, parts)


def report(metrics, parts):
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = None
        if ray.train.get_context().get_world_rank() == 0:
            torch.save({name: part.state_dict() for name, part in parts.items()}, Path(folder, "checkpoint.pt"))
            checkpoint = ray.train.Checkpoint.from_directory(folder)
        ray.train.report(metrics, checkpoint)


def main():
    options = common.parse_options(__doc__, "ray")
    # The workers cannot import a module that lies beside this script.
    ray.cloudpickle.register_pickle_by_value(common)
    trainer = ray.train.torch.TorchTrainer(
        train,
        train_loop_config=vars(options),
        scaling_config=ray.train.ScalingConfig(num_workers=2),
        run_config=ray.train.RunConfig(
            name="run", storage_path=str(options.output), failure_config=ray.train.FailureConfig(max_failures=2)
        ),
    )
    print(trainer.fit().metrics)


if __name__ == "__main__":
    main()
