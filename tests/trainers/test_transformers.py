import json
import shutil

import numpy as np
import pytest
from rank_support import on_ranks
from support import write

import rowfeed as rf

transformers = pytest.importorskip("transformers")
torch = pytest.importorskip("torch")

from rowfeed.transformers import TrainerMixin  # noqa: E402

ROWS = 45


class Trainer(TrainerMixin, transformers.Trainer):
    pass


class Model(torch.nn.Module):
    """Its outputs name their rows, and it notes the rows that it trains on."""

    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.zeros(())), []

    def forward(self, id, labels):
        if self.training:
            self.seen.append(id.tolist())
        return {"loss": ((self.weight - labels) ** 2).mean(), "logits": id[:, None].float()}


@pytest.fixture
def data(tmp_path):
    return rows_file(tmp_path / "rows.parquet", ROWS)


def rows_file(path, rows):
    ids = np.arange(rows)
    return write(path, {"id": ids, "label": ids.astype("f"), "unused": ["text"] * rows}, row_group_size=7)


def trainer(output, train=None, evaluate=None, metrics=None, **arguments):
    defaults = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "learning_rate": 0.1, "save_steps": 1}
    arguments = transformers.TrainingArguments(output, **defaults | {"num_train_epochs": 2} | arguments)
    return Trainer(Model(), arguments, train_dataset=train, eval_dataset=evaluate, compute_metrics=metrics)


def shuffled(data, batch_size=10, **options):
    return rf.Loader(data, batch_size, shuffle=True, **options)


def flat(batches):
    return [row for batch in batches for row in batch]


@pytest.mark.parametrize(
    ("arguments", "batches_by_update"),
    [
        ({}, range(1, 11)),
        ({"gradient_accumulation_steps": 2}, [2, 4, 5, 7, 9, 10]),
        ({"gradient_accumulation_steps": 3, "max_steps": 5}, [3, 5, 8, 10, 13]),
        ({"num_train_epochs": 1.4}, range(1, 8)),
    ],
)
def test_resumes_exactly_from_every_checkpoint(data, tmp_path, arguments, batches_by_update):
    whole = trainer(tmp_path / "whole", shuffled(data), **arguments)
    whole.train()
    assert whole.model.seen == [batch["id"].tolist() for batch in shuffled(data).steps(batches_by_update[-1])]
    for update, done in enumerate(batches_by_update[:-1], 1):
        resumed = trainer(tmp_path / "resumed", shuffled(data), **arguments | {"save_strategy": "no"})
        resumed.train(str(tmp_path / "whole" / f"checkpoint-{update}"))
        assert resumed.model.seen == whole.model.seen[done:]
        assert resumed.model.weight == whole.model.weight != 0
        assert resumed.state.global_step == len(batches_by_update)


@pytest.mark.parametrize(
    ("update", "batch_size", "accumulated"),
    [(3, 4, 1), (3, 4, 5), (3, 64, 3), (5, 4, 2), (5, 16, 2), (6, 4, 5), (6, 16, 2)],
)
def test_resumes_with_another_batch_size_and_accumulation(data, tmp_path, update, batch_size, accumulated):
    first = trainer(tmp_path, shuffled(data))
    first.train()
    checkpoint, settings = tmp_path / f"checkpoint-{update}", {"gradient_accumulation_steps": accumulated}
    second = trainer(tmp_path, shuffled(data, batch_size), save_strategy="no", **settings)
    second.train(checkpoint)
    seen = flat(first.model.seen[:update] + second.model.seen)
    assert sorted(seen[:ROWS]) == sorted(seen[ROWS:]) == list(range(ROWS))
    assert (second.state.global_step, second.state.epoch) == (second.state.max_steps, 2)

    by_steps = trainer(tmp_path, shuffled(data, batch_size), save_strategy="no", max_steps=14, **settings)
    by_steps.train(checkpoint)
    assert by_steps.state.global_step == 14


def test_a_finished_run_has_nothing_to_resume_and_a_new_one_starts_over(data, tmp_path):
    first = trainer(tmp_path, shuffled(data))
    first.train()
    seen, first.model.seen = first.model.seen, []
    first.train(resume_from_checkpoint=True)
    assert first.model.seen == []
    first.train()
    assert first.model.seen == seen


def test_checkpoint_holds_the_loaders_state(data, tmp_path):
    trainer(tmp_path, shuffled(data), max_steps=2).train()
    loader = shuffled(data)
    list(loader.steps(2))
    assert json.loads((tmp_path / "checkpoint-2" / "rowfeed_state.json").read_text()) == loader.state_dict()


@pytest.mark.parametrize("accumulated", [1, 2])
@pytest.mark.parametrize("update", [0, 2, 4])
@pytest.mark.parametrize("event", ["on_step_begin", "on_pre_optimizer_step", "on_step_end"])
def test_a_checkpoint_at_sigterm_loses_no_rows(data, tmp_path, event, update, accumulated):
    settings = {"gradient_accumulation_steps": accumulated, "save_strategy": "no"}
    whole = trainer(tmp_path / "whole", shuffled(data), **settings)
    whole.train()
    stopped = trainer(tmp_path, shuffled(data), enable_jit_checkpoint=True, **settings)
    callbacks = stopped.callback_handler.callbacks
    (manager,) = (each.jit_manager for each in callbacks if hasattr(each, "jit_manager"))

    def as_its_signal_handler_does(self, arguments, state, control, **_):
        manager.is_checkpoint_requested = state.global_step == update + (event == "on_step_end")

    callbacks.insert(0, type("Signal", (transformers.TrainerCallback,), {event: as_its_signal_handler_does})())
    stopped.train()
    resumed = trainer(tmp_path, shuffled(data), **settings)
    resumed.train(True)
    assert resumed.model.weight == whole.model.weight
    assert resumed.model.seen == whole.model.seen[-len(resumed.model.seen) :]


def test_checkpoints_that_do_not_fit(data, tmp_path):
    with pytest.raises(ValueError, match="No valid checkpoint"):
        trainer(tmp_path, shuffled(data)).train(True)
    with pytest.raises(FileNotFoundError, match="no checkpoint at"):
        trainer(tmp_path, shuffled(data)).train(tmp_path / "missing")
    first = trainer(tmp_path, shuffled(data))
    first.train()
    with pytest.raises(rf.StateError, match="seed"):
        trainer(tmp_path, shuffled(data, seed=1)).train(True)

    foreign = shutil.copytree(tmp_path / "checkpoint-7", tmp_path / "foreign")
    (foreign / "rowfeed_state.json").unlink()
    with pytest.raises(rf.StateError, match="ignore_data_skip"):
        trainer(tmp_path, shuffled(data)).train(foreign)
    from_the_top = trainer(tmp_path, shuffled(data), ignore_data_skip=True)
    from_the_top.train(foreign)
    assert from_the_top.model.seen == first.model.seen[5:8]


def evaluate_on_a_rank(files, output):
    results = []
    for path, batch_size, tail in files:
        loader = rf.Loader(path, batch_size, tail=tail)
        evaluator = trainer(output, None, {"a": loader}, lambda rows: {"ids": sorted(rows.label_ids.tolist())})
        results.append((evaluator.evaluate(), evaluator.predict(loader)))
    return results


def test_evaluation_on_two_ranks_counts_each_row_once(data, tmp_path):
    # With 21 rows, one rank's last batch is all padding.
    cases = [(45, 10, "short"), (45, 10, "pad"), (21, 10, "pad"), (21, 10, "short"), (1, 4, "pad")]
    files = [(rows_file(tmp_path / f"{rows}.parquet", rows), *settings) for rows, *settings in cases]
    for results in on_ranks(2, evaluate_on_a_rank, files, tmp_path):
        for (rows, *_), (metrics, predicted) in zip(cases, results, strict=True):
            assert metrics["eval_a_ids"] == list(range(rows))
            assert metrics["eval_a_loss"] == pytest.approx(np.mean(np.arange(rows) ** 2))
            assert predicted.predictions[:, 0].tolist() == predicted.label_ids.tolist() == list(range(rows))


def evaluate_in_one_tensor_parallel_group(data, output):
    evaluator = trainer(output)
    evaluator.model._tp_size = 2  # as from_pretrained(tp_plan=) sets it
    with pytest.raises(ValueError, match="Give it rank=process_index // 2 and world_size=1"):
        evaluator.evaluate(rf.Loader(data, 10))
    return evaluator.predict(rf.Loader(data, 10, rank=evaluator.args.process_index // 2, world_size=1))


def test_evaluation_under_tensor_parallelism_counts_each_row_once(data, tmp_path):
    for predicted in on_ranks(2, evaluate_in_one_tensor_parallel_group, data, tmp_path):
        assert predicted.label_ids.tolist() == list(range(ROWS))
        assert predicted.metrics["test_loss"] == pytest.approx(np.mean(np.arange(ROWS) ** 2))


class UlyssesTrainer(Trainer):
    """Stands in for DeepSpeed, which needs GPUs: it calls `iter` once, and makes two steps of each batch."""

    def get_sp_size(self):
        return 2

    def _prepare_for_training(self, *arguments):
        model, batches = super()._prepare_for_training(*arguments)
        return model, (batch for batch in iter(batches) for _ in range(2))


@pytest.mark.parametrize("accumulated", [1, 2, 3])
def test_under_ulysses_each_process_is_a_rank_and_a_resume_loses_no_batch(data, tmp_path, accumulated):
    arguments = trainer(tmp_path, gradient_accumulation_steps=accumulated).args
    whole = UlyssesTrainer(Model(), arguments, train_dataset=shuffled(data))
    whole.train()
    assert whole.model.seen == [batch["id"].tolist() for batch in shuffled(data).steps(10) for _ in range(2)]
    for update in 1, 2, 3:
        resumed = UlyssesTrainer(Model(), arguments, train_dataset=shuffled(data))
        resumed.args.save_strategy = "no"
        resumed.train(str(tmp_path / f"checkpoint-{update}"))
        assert resumed.model.seen == whole.model.seen[update * accumulated // 2 * 2 :]


def test_evaluation_between_steps_and_batch_by_batch(data, tmp_path):
    calls = []

    def metrics(rows, compute_result):
        calls.append((len(rows.label_ids), compute_result))
        return {"calls": len(calls)}

    settings = {"eval_strategy": "steps", "eval_steps": 3, "batch_eval_metrics": True, "num_train_epochs": 2}
    mixed = trainer(tmp_path, shuffled(data), rf.Loader(data, 20), metrics, **settings)
    mixed.train()
    assert calls == [(20, False), (20, False), (5, True)] * 4
    assert sorted(flat(mixed.model.seen)) == sorted([*range(ROWS)] * 2)


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_other_datasets_work_as_before(tmp_path):
    rows = [{"id": row, "labels": 1.0} for row in range(20)]
    plain = trainer(tmp_path, rows, rows)
    plain.train()
    resumed = trainer(tmp_path, rows, rows)
    resumed.train(str(tmp_path / "checkpoint-1"))
    assert resumed.model.seen == plain.model.seen[1:]
    assert resumed.evaluate()["eval_loss"] == plain.evaluate()["eval_loss"]


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_mistakes_are_named(data, tmp_path):
    with pytest.raises(TypeError, match="must come first"):
        type("Backwards", (transformers.Trainer, TrainerMixin), {})
    with pytest.raises(TypeError, match="TrainerMixin"):
        transformers.Trainer(Model(), trainer(tmp_path).args, train_dataset=shuffled(data)).train()
    with pytest.raises(ValueError, match="train on padding"):
        trainer(tmp_path, shuffled(data, tail="pad")).train()
    with pytest.raises(ValueError, match=r"1 data-parallel rank.*world_size=2"):
        trainer(tmp_path, shuffled(data, rank=0, world_size=2)).train()
    with pytest.raises(TypeError, match="dict of tensors, not a list"):
        trainer(tmp_path, shuffled(data, transform=list)).train()
    loader = shuffled(data)
    with pytest.raises(ValueError, match="Make a second one"):
        trainer(tmp_path, loader, loader, eval_strategy="steps", eval_steps=1).train()
    collating = trainer(tmp_path, loader, max_steps=1)
    collating.data_collator = lambda rows: rows
    with pytest.raises(ValueError, match="data_collator takes rows.*Leave it out"):
        collating.train()
    with pytest.raises(ValueError, match="not by data_seed. Give it seed=7"):
        trainer(tmp_path, shuffled(data), data_seed=7).train()
    for loader in shuffled(data, seed=7), rf.Loader(data, 10):
        trainer(tmp_path, loader, data_seed=7, max_steps=1).train()
