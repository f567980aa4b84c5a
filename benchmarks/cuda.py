"""What `device="cuda"` gains over copying each batch in the training loop. It fails where there is no GPU."""

import argparse
import sys
from collections.abc import Callable

import torch
import workloads
from measuring import paired, report, seconds

import rowfeed as rf


def trainer(name: str, device: str, ahead: bool, steps: int, width: int) -> Callable[[], None]:
    """Take `steps` batches, which the loader copies `ahead`. Each step multiplies matrices of this `width`."""
    options = {"columns": workloads.columns(name), "shuffle": True, "device": device if ahead else None}
    loader = rf.Loader(workloads.folder(name), workloads.WORKLOADS[name].batch_size, **options)
    weights = torch.rand(width, width, device=device)

    def train() -> None:
        total = torch.zeros((), device=device)
        for batch in loader.steps(steps):
            total += sum(value.to(device).sum() for value in batch.values()) + (weights @ weights).sum()
        total.item()  # waits for the device

    train()
    return train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(workloads.WORKLOADS), metavar="WORKLOAD")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--width", type=int, default=4096, help="of the matrices that stand for a model")
    options = parser.parse_args()
    if options.device.startswith("cuda"):
        if not torch.cuda.is_available():
            sys.exit("This benchmark needs a CUDA GPU, and torch finds none.")
        print(torch.cuda.get_device_name(options.device))
    for name in options.names:
        rows = options.steps * workloads.WORKLOADS[name].batch_size
        alone = seconds(trainer(name, options.device, True, options.steps, 1))
        report(f"{name} with device={options.device!r} and no model", rows / alone / 1000, "k rows/s")
        in_loop, ahead = (trainer(name, options.device, each, options.steps, options.width) for each in (False, True))
        report(f"{name} with a model: times as fast as copying in the loop", paired(in_loop, ahead), least=1)


if __name__ == "__main__":
    main()
