"""Lets Hugging Face's `Trainer` train and evaluate on a `Loader`.

`Trainer` assumes that every epoch has the same number of steps, and works out its place from the
step count. Neither holds after a resume on another number of ranks, so here the loader's saved
state decides the place, and the loader's length is asked anew in each epoch.
"""

import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rowfeed._errors import StateError, printable, warn
from rowfeed._loader.internals import Internals
from rowfeed._loader.loader import Loader
from rowfeed._loader.outputs import framework
from rowfeed._storage.locate import locate

__all__ = ["TrainerMixin"]

_transformers = framework("transformers", "rowfeed.transformers")
framework("accelerate", "rowfeed.transformers")

import torch  # noqa: E402
from accelerate.data_loader import DataLoaderStateMixin  # noqa: E402
from accelerate.utils import find_batch_size, recursively_apply  # noqa: E402
from transformers.trainer_utils import get_last_checkpoint  # noqa: E402

_Base: Any = _transformers.Trainer if TYPE_CHECKING else object

_STATE_FILE = "rowfeed_state.json"
_OVERRIDDEN = ("get_resumed_dataloader", "_init_training_state", "_run_epoch", "_save_rng_state")


class TrainerMixin(_Base):  # type: ignore[misc]
    """Makes a `Trainer` take a `Loader` as `train_dataset`, `eval_dataset` or the argument of `predict`.

    Put it first: `class Trainer(TrainerMixin, transformers.Trainer)`. Other datasets work as before.
    """

    # While resuming: the updates that were made, and the loader's state.
    _saved_position: tuple[int, Any] | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        trainer, order = _transformers.Trainer, cls.__mro__
        if trainer in order and order.index(trainer) < order.index(TrainerMixin):
            raise TypeError(f"TrainerMixin must come first: class {cls.__name__}(TrainerMixin, Trainer).")
        if missing := [name for name in _OVERRIDDEN if not hasattr(trainer, name)]:
            raise ImportError(
                f"The Trainer of transformers {_transformers.__version__} lacks {', '.join(missing)}. "
                "Install a version that rowfeed supports: pip install 'rowfeed[transformers]'."
            )

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        self._saved_position = None
        if isinstance(self.train_dataset, Loader) and resume_from_checkpoint and not self.args.ignore_data_skip:
            if resume_from_checkpoint is True:
                # With none to be found, Trainer raises its own error.
                resume_from_checkpoint = get_last_checkpoint(self.args.output_dir) or True
            if resume_from_checkpoint is not True:
                self._saved_position = _read_position(Path(resume_from_checkpoint))
        return super().train(resume_from_checkpoint, *arguments, **options)

    def get_train_dataloader(self) -> Any:
        loader = self.train_dataset
        if not isinstance(loader, Loader):
            return super().get_train_dataloader()
        self.args.per_device_train_batch_size = self._train_batch_size = loader.batch_size
        ranks = self.get_total_train_batch_size(self.args) // loader.batch_size // self.args.gradient_accumulation_steps
        if ranks != (world_size := Internals(loader).world_size):
            raise ValueError(
                f"The Trainer has {ranks} data-parallel rank(s), but the loader has world_size={world_size}. "
                "Leave out rank= and world_size=, or under tensor parallelism give the data-parallel group=."
            )
        to_inputs = self._inputs_maker("Training")
        if Internals(loader).pads and self.args.remove_unused_columns and "valid" not in self._signature_columns:
            raise ValueError("The model takes no `valid`, so it would train on padding. Use tail='short' or 'drop'.")
        return _Batches(loader, to_inputs)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, _Batches):
            return dataloader
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        loader = self.eval_dataset if eval_dataset is None else eval_dataset
        loader = self.eval_dataset[loader] if isinstance(loader, str) else loader
        return self._evaluation(loader) if isinstance(loader, Loader) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Loader):
            return self._evaluation(test_dataset)
        return super().get_test_dataloader(test_dataset)

    def num_examples(self, dataloader: Any) -> Any:
        if isinstance(dataloader, _Batches):
            return Internals(dataloader.loader).rows
        return super().num_examples(dataloader)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(dataloader, _EvaluationBatches):
            return super().evaluation_loop(dataloader, *arguments, **options)
        usual_gather: Any = getattr(self, "gather_function")  # noqa: B009
        self.gather_function = dataloader.gather
        try:
            output = super().evaluation_loop(dataloader, *arguments, **options)
        finally:
            self.gather_function = usual_gather
            dataloader.end()
        if self.args.eval_do_concat_batches:
            in_order = dataloader.rank_by_rank
            output = output._replace(predictions=in_order(output.predictions), label_ids=in_order(output.label_ids))
        return output._replace(num_samples=dataloader.rows_seen)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        values = super().set_initial_training_values(args, dataloader)
        if not isinstance(dataloader, _Batches) or self._saved_position is None:
            return values
        epochs, epoch_updates, *unchanged, max_steps = values
        loader, (updates_done, state) = dataloader.loader, self._saved_position
        loader.load_state_dict(state)
        updates_left = math.ceil((len(loader) - Internals(loader).steps_done) / args.gradient_accumulation_steps)
        # How many more updates there are up to this epoch's end than if all had been made with today's settings.
        surplus = updates_done + updates_left - epoch_updates * (loader.epoch + 1)
        if args.max_steps > 0:
            epochs = math.ceil((max_steps - surplus) / epoch_updates)
        else:
            max_steps += surplus
        return epochs, epoch_updates, *unchanged, max_steps

    def _init_training_state(self, *arguments: Any, **options: Any) -> Any:
        """The epoch to go on with, and the batches of it that are done."""
        place = super()._init_training_state(*arguments, **options)
        if self._saved_position is None:
            return place
        return self.train_dataset.epoch, self.train_dataset._where().steps

    def _run_epoch(self, **options: Any) -> Any:
        if isinstance(batches := options["train_dataloader"], _Batches):
            loader, accumulated = batches.loader, self.args.gradient_accumulation_steps
            loader.set_epoch(options["epoch"])
            # Trainer counts on having stopped at a whole update, but the accumulation may have changed since.
            done = Internals(loader).steps_done
            steps = len(loader) - done % accumulated
            options.update(
                steps_in_epoch=steps,
                num_update_steps_per_epoch=math.ceil(steps / accumulated),
                steps_trained_in_current_epoch=done - done % accumulated,
            )
        return super()._run_epoch(**options)

    def _save_rng_state(self, output_dir: str) -> None:
        # Unlike a callback's on_save, this comes before trainer_state.json and before old checkpoints are deleted.
        super()._save_rng_state(output_dir)
        if isinstance(self.train_dataset, Loader) and self.args.should_save:
            store, path = locate(os.path.join(output_dir, _STATE_FILE))
            with store.write(path) as file:
                file.write(json.dumps(self.train_dataset.state_dict()).encode())

    def _evaluation(self, loader: Loader) -> "_EvaluationBatches":
        if loader is self.train_dataset and self.is_in_train:
            raise ValueError("A loader has one position, so it cannot evaluate while it trains. Make a second one.")
        self.args.per_device_eval_batch_size = loader.batch_size
        return _EvaluationBatches(loader, self._inputs_maker("Evaluation"), self.accelerator)

    def _inputs_maker(self, description: str) -> Callable[[Any], dict[str, Any]]:
        """What Trainer does to the rows of other datasets, done to a batch."""
        collator = self.data_collator
        if collator is not _transformers.default_data_collator and (
            type(collator) is not _transformers.DataCollatorWithPadding
        ):
            warn("data_collator is not called on a Loader's batches. Do its work in the loader's transform=.")
        without_unused = self._get_collator_with_removed_columns(list, description)

        def to_inputs(batch: Any) -> dict[str, Any]:
            if not isinstance(batch, Mapping):
                raise TypeError(f"Trainer needs each batch as a dict of tensors, not a {type(batch).__name__}.")
            inputs: dict[str, Any] = without_unused([dict(batch)])[0]
            if "label" in inputs and "labels" not in inputs:
                inputs["labels"] = inputs.pop("label")
            return inputs

        return to_inputs


def _read_position(checkpoint: Path) -> tuple[int, Any]:
    if not checkpoint.is_dir():
        raise FileNotFoundError(f"There is no checkpoint at {printable(str(checkpoint))}.")
    try:
        state, progress = (json.loads((checkpoint / name).read_bytes()) for name in (_STATE_FILE, "trainer_state.json"))
    except (FileNotFoundError, ValueError) as error:
        raise StateError(
            f"The checkpoint {printable(str(checkpoint))} does not say where its loader was: {error}. Resume from "
            "another, or set ignore_data_skip=True to start its epoch from the top."
        ) from None
    return progress["global_step"], state


class _Batches:
    """A loader, from the top of epoch 0, as Trainer's dataloader."""

    def __init__(self, loader: Loader, to_inputs: Callable[[Any], dict[str, Any]]) -> None:
        self.loader, self._to_inputs = loader, to_inputs
        # Setting the current epoch would change nothing.
        loader.set_epoch(loader.epoch + 1)
        loader.set_epoch(0)

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self._to_inputs, self.loader)


class _EvaluationBatches(_Batches, DataLoaderStateMixin):  # type: ignore[misc]
    """Counts each row once in the metrics. Accelerate's gather would need batches of one size on all ranks."""

    def __init__(self, loader: Loader, to_inputs: Callable[[Any], dict[str, Any]], accelerator: Any) -> None:
        super().__init__(loader, to_inputs)
        self._accelerator, self.gradient_state = accelerator, accelerator.gradient_state
        self._counts: list[list[int]] = []  # [steps, ranks]: the real rows

    @property
    def rows_seen(self) -> int:
        return sum(map(sum, self._counts))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._counts, steps = [], len(self)
        # From this, Trainer learns which batch is the last, for batch_eval_metrics.
        self.begin()
        for step, batch in enumerate(self.loader, 1):
            self.end_of_dataloader = step == steps
            valid = batch["valid"] if Internals(self.loader).pads else None
            inputs = self._to_inputs(batch)
            rows = find_batch_size(inputs) if valid is None else int(valid.sum())
            # A batch that is all padding still goes through the model, which may exchange data among ranks.
            if valid is not None and 0 < rows < len(valid):
                inputs = recursively_apply(lambda tensor, keep: tensor[keep], inputs, valid)
            count = torch.tensor([rows], device=self._accelerator.device)
            self._counts.append(self._accelerator.gather(count).tolist())
            yield inputs
        self.end()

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
