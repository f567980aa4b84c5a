"""A loader in the role of a Trainer's dataloader."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.utils import find_batch_size, recursively_apply

from rowfeed._loader.internals import Internals
from rowfeed._loader.loader import Loader
from rowfeed.transformers._documents import Inputs
from rowfeed.transformers._inputs import InputsMaker


class TrainerBatches:
    """A loader, from the top of epoch 0, as Trainer's dataloader."""

    def __init__(self, loader: Loader, maker: InputsMaker) -> None:
        self.loader, self._maker = loader, maker
        # Setting the current epoch would change nothing.
        loader.set_epoch(loader.epoch + 1)
        loader.set_epoch(0)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Inputs]:
        return map(self._maker.finish, map(self._maker.by_row, self.loader))


class UlyssesBatches(TrainerBatches):
    """DeepSpeed's Ulysses takes a batch from each rank of a group, and then makes one step of each on all of them.

    It calls `iter` only once, so the batches go on from epoch to epoch.
    """

    state_before_last: Any = None

    def __iter__(self) -> Iterator[Inputs]:
        batches = self.loader.steps()
        while True:
            self.state_before_last = self.loader.state_dict()
            yield self._maker.finish(self._maker.by_row(next(batches)))


class EvaluationBatches(TrainerBatches, DataLoaderStateMixin):  # type: ignore[misc]
    """Counts each row once in the metrics. Accelerate's gather would need batches of one size on all ranks."""

    def __init__(self, loader: Loader, maker: InputsMaker, accelerator: Any) -> None:
        super().__init__(loader, maker)
        self._accelerator, self.gradient_state = accelerator, accelerator.gradient_state
        self._counts: list[list[int]] = []  # [steps, processes]: the real rows, or 0 where another process has the same
        self._weight, self._losses = 0, list[tuple[float, int]]()

    @property
    def rows_seen(self) -> int:
        return sum(map(sum, self._counts))

    def __iter__(self) -> Iterator[Inputs]:
        self._counts, self._losses, steps = [], [], len(self)
        ranks = self._of_all(self.loader.rank)
        is_first = ranks.index(self.loader.rank) == self._accelerator.process_index
        # From this, Trainer learns which batch is the last, for batch_eval_metrics.
        self.begin()
        for step, batch in enumerate(self.loader, 1):
            self.end_of_dataloader = step == steps
            valid = batch["valid"] if Internals(self.loader).pads else None
            inputs = self._maker.by_row(batch)
            rows = find_batch_size(inputs) if valid is None else int(valid.sum())
            # A batch that is all padding still goes through the model, which may exchange data among ranks.
            if valid is not None and 0 < rows < len(valid):
                inputs = recursively_apply(lambda tensor, keep: tensor[keep], inputs, valid)
            self._counts.append(self._of_all(rows if is_first else 0))
            self._weight = self._maker.rows_with_a_loss(inputs, rows)
            yield self._maker.finish(inputs)
        self.end()

    def add_loss(self, loss: float) -> None:
        """Note the mean loss of the batch that was last handed over."""
        if self._weight:
            self._losses.append((loss, self._weight))

    def mean_loss(self, only_finite: bool) -> float:
        """Return the mean of all processes' losses, each weighted by its rows that have something to predict."""
        losses = [(loss, rows) for loss, rows in self._losses if math.isfinite(loss) or not only_finite]
        total = sum(self._of_all(float(sum(loss * rows for loss, rows in losses))))
        weight = sum(self._of_all(sum(rows for _, rows in losses)))
        return float(total / weight) if weight else math.nan

    def _of_all(self, number: float) -> list[Any]:
        return list(self._accelerator.gather(torch.tensor([number], device=self._accelerator.device)).tolist())

    def gather(self, results: Any) -> Any:
        """This step's results for the real rows of all ranks."""
        return recursively_apply(self._gather_tensor, results, error_on_other_type=True)

    def rank_by_rank(self, gathered: Any) -> Any:
        """All steps' gathered results with each rank's together, which for an unshuffled loader is file order."""
        counts = torch.tensor(self._counts, dtype=torch.int64)
        ranks = torch.arange(counts.shape[-1]).repeat(len(counts)).repeat_interleave(counts.flatten())
        order = ranks.argsort(stable=True).numpy()
        return recursively_apply(
            lambda array: array[order], gathered, test_type=lambda array: getattr(array, "shape", ())[:1] == order.shape
        )

    def _gather_tensor(self, tensor: Any) -> Any:
        counts = self._counts[-1]
        tensor = self._accelerator.pad_across_processes(torch.atleast_1d(tensor), dim=0)
        parts = self._accelerator.gather(tensor).chunk(len(counts))
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])
