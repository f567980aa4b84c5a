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
from pathlib import Path
from typing import TYPE_CHECKING, Any

import transformers
from transformers.trainer_utils import get_last_checkpoint

from rowfeed._errors import StateError, printable
from rowfeed._loader.internals import Internals
from rowfeed._loader.loader import Loader
from rowfeed._storage.locate import locate
from rowfeed.transformers import _trl as trl
from rowfeed.transformers._batches import EvaluationBatches, TrainerBatches, UlyssesBatches
from rowfeed.transformers._inputs import InputsMaker

_Base: Any = transformers.Trainer if TYPE_CHECKING else object

_STATE_FILE = "rowfeed_state.json"
_OVERRIDDEN = (
    "get_resumed_dataloader",
    "_init_training_state",
    "_run_epoch",
    "_save_rng_state",
    "_get_num_items_in_batch",
)
# These only pad and stack rows, which a loader has done.
_PADDING_COLLATORS = (
    transformers.DefaultDataCollator,
    transformers.DataCollatorWithPadding,
    transformers.DataCollatorForSeq2Seq,
    transformers.DataCollatorForTokenClassification,
)


class TrainerMixin(_Base):  # type: ignore[misc]
    """This makes a `Trainer` take a `Loader` as `train_dataset`, as `eval_dataset`, or as the argument of `predict`.

    Put it first, as in `class Trainer(TrainerMixin, transformers.Trainer)` or `(TrainerMixin, trl.SFTTrainer)`. Other
    datasets work as before.
    """

    # While resuming: the updates that were made, and the loader's state.
    _saved_position: tuple[int, Any] | None = None
    # What SFTTrainer's constructor gets in place of a loader.
    _stand_in: Any = None
    # While training: the updates that were made when batches were last fetched, and the loader's state before that.
    _fetched_from: tuple[int, Any] | None = None
    _steps_fetched = 0
    _training_batches: Any = None
    _evaluation_batches: EvaluationBatches | None = None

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
        held_out = given.get("eval_dataset")
        datasets = [given.get("train_dataset"), *(held_out.values() if isinstance(held_out, dict) else [held_out])]
        if any(isinstance(dataset, Loader) for dataset in datasets):
            trl.refuse_other_trainers(self)
        if not (trl.is_sft(self) and isinstance(loader := datasets[0], Loader)):
            super().__init__(*arguments, **options)
            return
        trl.check_settings(given.get("args"), given.get("formatting_func"))
        self._stand_in = trl.stand_in()
        super().__init__(**given | {"train_dataset": self._stand_in})
        self.train_dataset = loader

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **options: Any) -> Any:
        self._saved_position, self._fetched_from, self._steps_fetched = None, None, 0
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
        self.args.per_device_train_batch_size = self._train_batch_size = Internals(loader).batch_rows
        self._check_ranks(loader)
        if None not in (seeds := (self.args.data_seed, Internals(loader).shuffle_seed)) and seeds[0] != seeds[1]:
            raise ValueError(f"The loader shuffles with seed={seeds[1]}, not by data_seed. Give it seed={seeds[0]}.")
        kind = UlyssesBatches if self.get_sp_size() > 1 else TrainerBatches
        self._training_batches = kind(loader, self._inputs_maker(loader, "Training"))
        return self._training_batches

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(self.train_dataset, Loader):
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
        usual: Any = getattr(self, "gather_function"), self.args.average_tokens_across_devices  # noqa: B009
        # Each batch's loss is then its own mean, whatever the other ranks' batches hold.
        self.gather_function, self.args.average_tokens_across_devices = dataloader.gather, False
        self._evaluation_batches = dataloader
        try:
            output = super().evaluation_loop(dataloader, *arguments, **options)
        finally:
            self.gather_function, self.args.average_tokens_across_devices = usual
            self._evaluation_batches = None
            dataloader.end()
        # `evaluate` and `predict` pass the prefix by keyword.
        if (name := options.get("metric_key_prefix", "eval") + "_loss") in output.metrics:
            output.metrics[name] = dataloader.mean_loss(self.args.logging_nan_inf_filter)
        if self.args.eval_do_concat_batches:
            in_order = dataloader.rank_by_rank
            output = output._replace(predictions=in_order(output.predictions), label_ids=in_order(output.label_ids))
        return output._replace(num_samples=dataloader.rows_seen)

    def prediction_step(self, *arguments: Any, **options: Any) -> Any:
        results = super().prediction_step(*arguments, **options)
        if self._evaluation_batches is not None and results[0] is not None:
            self._evaluation_batches.add_loss(results[0].item())
        return results

    def _get_num_items_in_batch(self, *arguments: Any, **options: Any) -> Any:
        count = super()._get_num_items_in_batch(*arguments, **options)
        # Trainer divides by the ranks that share a batch even when it has not summed over them.
        return count if count is None or self._evaluation_batches is None else count * self.get_tp_size()

    def get_batch_samples(self, *arguments: Any, **options: Any) -> Any:
        if isinstance(self.train_dataset, Loader):
            self._fetched_from = self.state.global_step, self._state_after_fetched()
        batches, count = super().get_batch_samples(*arguments, **options)
        self._steps_fetched += len(batches)
        return batches, count

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        values = super().set_initial_training_values(args, dataloader)
        if not isinstance(dataloader, TrainerBatches):
            return values
        loader, updates = dataloader.loader, 0
        if self._saved_position is not None:
            updates, state = self._saved_position
            loader.load_state_dict(state)
        elif not Internals(loader).has_unequal_epochs:
            return values
        epochs, epoch_updates, *unchanged, max_steps = values
        accumulated, (steps, done) = args.gradient_accumulation_steps, self._steps_of_epoch()
        updates += math.ceil((steps - done) / accumulated)
        # How many more updates there are up to an epoch's end than if all had as many as Trainer assumes.
        surplus, epoch = updates - epoch_updates * (loader.epoch + 1), loader.epoch + 1
        while Internals(loader).has_unequal_epochs and (updates < max_steps if args.max_steps > 0 else epoch < epochs):
            updates += math.ceil(Internals(loader).steps_of(epoch) * self.get_sp_size() / accumulated)
            surplus, epoch = updates - epoch_updates * (epoch + 1), epoch + 1
        if args.max_steps > 0:
            epochs = max(math.ceil((max_steps - surplus) / epoch_updates), epoch)
        else:
            max_steps += surplus
        return epochs, epoch_updates, *unchanged, max_steps

    def _init_training_state(self, *arguments: Any, **options: Any) -> Any:
        """The epoch to go on with, and the batches of it that are done."""
        place = super()._init_training_state(*arguments, **options)
        if self._saved_position is None:
            return place
        return self.train_dataset.epoch, self._steps_of_epoch()[1]

    def _run_epoch(self, **options: Any) -> Any:
        if isinstance(self.train_dataset, Loader):
            self.train_dataset.set_epoch(options["epoch"])
            accumulated, (steps, done) = self.args.gradient_accumulation_steps, self._steps_of_epoch()
            # Trainer counts on having stopped at a whole update, but the accumulation may have changed since.
            steps -= done % accumulated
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
            # A checkpoint at SIGTERM may come before the update whose batches have been fetched.
            updates, earlier = self._fetched_from or (None, None)
            state = earlier if updates == self.state.global_step else self._state_after_fetched()
            store, path = locate(os.path.join(output_dir, _STATE_FILE))
            with store.write(path) as file:
                file.write(json.dumps(state).encode())

    def _state_after_fetched(self) -> Any:
        """The loader's state. If Ulysses has made only some of its last batches' steps, it is that before them."""
        if self._steps_fetched % self.get_sp_size():
            return self._training_batches.state_before_last
        return self.train_dataset.state_dict()

    def _steps_of_epoch(self) -> tuple[int, int]:
        """How many steps the current epoch has and how many are done, as Trainer counts them."""
        loader, steps_of_batch = self.train_dataset, self.get_sp_size()
        return len(loader) * steps_of_batch, Internals(loader).steps_done * steps_of_batch

    def _check_ranks(self, loader: Loader) -> None:
        """The processes of a tensor- or context-parallel group must get the same batches. Those of Ulysses must not."""
        copies = self.get_tp_size() * self.get_cp_size()
        if (ranks := self.args.world_size // copies) != loader.world_size:
            repair = f"Give it rank=process_index // {copies} and world_size={ranks}, or the data-parallel group=."
            raise ValueError(
                f"The Trainer has {ranks} data-parallel rank(s), but the loader has world_size={loader.world_size}. "
                + (repair if copies > 1 else "Leave out rank=, world_size= and group=.")
            )

    def _evaluation(self, loader: Loader) -> EvaluationBatches:
        if loader is self.train_dataset and self.is_in_train:
            raise ValueError("A loader has one position, so it cannot evaluate while it trains. Make a second one.")
        # Every process may also evaluate all rows.
        if loader.world_size > 1:
            self._check_ranks(loader)
        self.args.per_device_eval_batch_size = Internals(loader).batch_rows
        return EvaluationBatches(loader, self._inputs_maker(loader, "Evaluation"), self.accelerator)

    def _inputs_maker(self, loader: Loader, purpose: str) -> InputsMaker:
        trl.refuse_other_trainers(self)
        collator = self.data_collator
        only_pads = collator is transformers.default_data_collator or type(collator) in _PADDING_COLLATORS
        if not (only_pads or trl.is_usual_collator(collator)):
            raise ValueError(
                "A data_collator takes rows, so it cannot be called on a Loader's batches. Leave it out. A "
                "TokenDataset makes a language model's labels, and the loader's transform= can do other work."
            )
        return InputsMaker(self, loader, purpose)

    # SFTTrainer calls these two, in its constructor and in `evaluate`.

    def _prepare_dataset(self, dataset: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(dataset, Loader) or dataset is self._stand_in:
            trl.refuse_other_trainers(self)
            return dataset
        return super()._prepare_dataset(dataset, *arguments, **options)

    def _reject_skip_prepare_without_labels(self, datasets: Mapping[str, Any], *arguments: Any) -> None:
        others = {name: dataset for name, dataset in datasets.items() if not isinstance(dataset, Loader)}
        super()._reject_skip_prepare_without_labels(others, *arguments)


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
