"""The methods of `Trainer` that must change for it to read a `Loader`.

`Trainer` assumes that every epoch has the same number of steps, and works out its place from the
step count. Neither holds after a resume on another number of ranks, so here the loader's saved
state decides the place, and the loader's length is asked anew in each epoch.
"""

import inspect
import json
import math
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers
from transformers.trainer_utils import get_last_checkpoint

from rowfeed._errors import StateError, printable, warn
from rowfeed._loader.internals import Internals
from rowfeed._loader.loader import Loader
from rowfeed._storage.locate import locate
from rowfeed.transformers import _sft as sft
from rowfeed.transformers._batches import EvaluationBatches, Inputs, InputsMaker, TrainerBatches

_Base: Any = transformers.Trainer if TYPE_CHECKING else object

_STATE_FILE = "rowfeed_state.json"
_OVERRIDDEN = ("get_resumed_dataloader", "_init_training_state", "_run_epoch", "_save_rng_state")


class TrainerMixin(_Base):  # type: ignore[misc]
    """This makes a `Trainer` take a `Loader` as `train_dataset`, as `eval_dataset`, or as the argument of `predict`.

    Put it first, as in `class Trainer(TrainerMixin, transformers.Trainer)` or `(TrainerMixin, trl.SFTTrainer)`. Other
    datasets work as before.
    """

    # While resuming: the updates that were made, and the loader's state.
    _saved_position: tuple[int, Any] | None = None
    # What SFTTrainer's constructor gets in place of a loader.
    _stand_in: Any = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        trainer, order = transformers.Trainer, cls.__mro__
        if trainer in order and order.index(trainer) < order.index(TrainerMixin):
            raise TypeError(f"TrainerMixin must come first: class {cls.__name__}(TrainerMixin, Trainer).")
        if missing := [name for name in _OVERRIDDEN if not hasattr(trainer, name)]:
            raise ImportError(
                f"The Trainer of transformers {transformers.__version__} lacks {', '.join(missing)}. "
                "Install a version that rowfeed supports: pip install 'rowfeed[transformers]'."
            )

    def __init__(self, *arguments: Any, **options: Any) -> None:
        parameters = inspect.signature(super().__init__).parameters
        given = dict(zip(parameters, arguments, strict=False)) | options
        if not (sft.is_sft(self) and isinstance(loader := given.get("train_dataset"), Loader)):
            super().__init__(*arguments, **options)
            return
        sft.check_settings(given.get("args"), given.get("formatting_func"))
        self._stand_in = sft.stand_in()
        super().__init__(**given | {"train_dataset": self._stand_in})
        self.train_dataset = loader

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
        if ranks != (world_size := loader.world_size):
            raise ValueError(
                f"The Trainer has {ranks} data-parallel rank(s), but the loader has world_size={world_size}. "
                "Leave out rank= and world_size=, or under tensor parallelism give the data-parallel group=."
            )
        maker = self._inputs_maker(loader, "Training")
        # For SFTTrainer, rows of padding get no labels.
        keeps_padding = Internals(loader).pads and not sft.is_sft(self)
        if keeps_padding and self.args.remove_unused_columns and "valid" not in self._signature_columns:
            raise ValueError("The model takes no `valid`, so it would train on padding. Use tail='short' or 'drop'.")
        return TrainerBatches(loader, maker)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, TrainerBatches):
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
        if isinstance(dataloader, TrainerBatches):
            return Internals(dataloader.loader).rows
        return super().num_examples(dataloader)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(dataloader, EvaluationBatches):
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
        if not isinstance(dataloader, TrainerBatches) or self._saved_position is None:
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
        return self.train_dataset.epoch, Internals(self.train_dataset).steps_done

    def _run_epoch(self, **options: Any) -> Any:
        if isinstance(batches := options["train_dataloader"], TrainerBatches):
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

    def _evaluation(self, loader: Loader) -> EvaluationBatches:
        if loader is self.train_dataset and self.is_in_train:
            raise ValueError("A loader has one position, so it cannot evaluate while it trains. Make a second one.")
        self.args.per_device_eval_batch_size = loader.batch_size
        return EvaluationBatches(loader, self._inputs_maker(loader, "Evaluation"), self.accelerator)

    def _inputs_maker(self, loader: Loader, description: str) -> InputsMaker:
        """What Trainer does to the rows of other datasets, done to a batch."""
        collator = self.data_collator
        if not (
            collator is transformers.default_data_collator
            or type(collator) is transformers.DataCollatorWithPadding
            or sft.is_usual_collator(collator)
        ):
            warn("data_collator is not called on a Loader's batches. Do its work in the loader's transform=.")
        if sft.is_sft(self):
            return self._sft_inputs_maker(loader)
        without_unused = self._get_collator_with_removed_columns(list, description)

        def by_row(batch: Any) -> Inputs:
            inputs: Inputs = without_unused([_as_dict(batch)])[0]
            if "label" in inputs and "labels" not in inputs:
                inputs["labels"] = inputs.pop("label")
            return inputs

        return InputsMaker(by_row)

    def _sft_inputs_maker(self, loader: Loader) -> InputsMaker:
        if Internals(loader).shifts_labels:
            raise ValueError("SFTTrainer shifts the labels itself. Leave shift=True out of the TokenDataset.")
        wanted = sft.model_arguments(self) if self.args.remove_unused_columns else None

        def by_row(batch: Any) -> Inputs:
            inputs = sft.with_labels(_as_dict(batch))
            return {name: value for name, value in inputs.items() if wanted is None or name in wanted}

        return InputsMaker(by_row, partial(sft.with_boundaries, self.model.config))

    # SFTTrainer calls these two, in its constructor and in `evaluate`.

    def _prepare_dataset(self, dataset: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(dataset, Loader) or dataset is self._stand_in:
            return dataset
        return super()._prepare_dataset(dataset, *arguments, **options)

    def _reject_skip_prepare_without_labels(self, datasets: Mapping[str, Any], *arguments: Any) -> None:
        others = {name: dataset for name, dataset in datasets.items() if not isinstance(dataset, Loader)}
        super()._reject_skip_prepare_without_labels(others, *arguments)


def _as_dict(batch: Any) -> Inputs:
    if not isinstance(batch, Mapping):
        raise TypeError(f"Trainer needs each batch as a dict of tensors, not a {type(batch).__name__}.")
    return dict(batch)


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
