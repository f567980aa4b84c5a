"""TRL's `SFTTrainer`, with tiny models of real architectures."""

import numpy as np
import pytest
from rank_support import on_ranks
from support import write
from tokenizer_support import END, tiny_tokenizer

import rowfeed as rf

trl = pytest.importorskip("trl")

import datasets  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

from rowfeed.transformers import TrainerMixin  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")

SEQ_LEN = 24
_RNG = np.random.default_rng(0)
IDS = [_RNG.integers(2, 64, size).tolist() for size in _RNG.integers(4, 15, 36)]
# The first half of a document is its prompt.
LABELS = [[-100] * (len(ids) // 2) + ids[len(ids) // 2 :] for ids in IDS]
PADDED = [rf.Padded("input_ids", mask="attention_mask", multiple_of=8), rf.Padded("labels", multiple_of=8)]


class Trainer(TrainerMixin, trl.SFTTrainer):
    """It notes the inputs that it trains on."""

    def training_step(self, model, inputs, *arguments):
        self.seen = [*getattr(self, "seen", []), dict(inputs)]
        return super().training_step(model, inputs, *arguments)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write(tmp_path_factory.mktemp("tokens") / "a.parquet", {"input_ids": IDS, "labels": LABELS})


def make_model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
    # With large weights, what a token attends to shows in the loss.
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.5}
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model("llama", **sizes))


def trainer(output, train, evaluate=None, **settings):
    defaults = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    defaults |= {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    settings = trl.SFTConfig(str(output), **defaults | {"num_train_epochs": 1, "logging_steps": 1} | settings)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tiny_tokenizer(), eos_token=END)
    return Trainer(make_model(), settings, None, train, evaluate, processing_class=tokenizer)


def packed(data, batch_size, **options):
    return rf.Loader(rf.TokenDataset(data, SEQ_LEN, pack="whole"), batch_size, **options)


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().numpy()


def one_at_a_time():
    """The loss over all labels with each document alone, and the weights after one step on it."""
    model, count = make_model(), sum(label != -100 for labels in LABELS for label in labels)
    loss = sum(
        model(torch.tensor([ids]), labels=torch.tensor([labels]), num_items_in_batch=count).loss
        for ids, labels in zip(IDS, LABELS, strict=True)
    )
    loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    return pytest.approx(loss.item(), rel=1e-5), pytest.approx(weights(model), abs=1e-5)


def test_packed_documents_do_not_see_each_other(data, tmp_path):
    loss, stepped = one_at_a_time()
    tuner = trainer(tmp_path, packed(data, 64), packed(data, 64))
    assert tuner.evaluate()["eval_loss"] == loss
    tuner.train()
    assert losses(tuner) == [loss]
    assert weights(tuner.model) == stepped


def test_flash_attention_gets_the_boundaries_that_trl_would_give_it(data, tmp_path):
    tuner = trainer(tmp_path, packed(data, 4))
    for inputs, batch in zip(tuner.get_train_dataloader(), packed(data, 4), strict=True):
        rows = []
        for ids, labels, positions in zip(batch["input_ids"], batch["labels"], batch["position_ids"], strict=True):
            lengths = np.diff([*np.flatnonzero(positions == 0), SEQ_LEN]).tolist()
            rows.append({"input_ids": ids.tolist(), "labels": labels.tolist(), "seq_lengths": lengths})
        assert inputs.pop("use_cache") is False
        torch.testing.assert_close(inputs, type(tuner.data_collator)(pad_token_id=0)(rows))


@pytest.mark.parametrize("tail", ["short", "pad"])
@pytest.mark.parametrize("layout", ["packed", "padded"])
def test_accumulated_batches_give_the_loss_and_the_step_of_one_large_batch(data, tmp_path, layout, tail):
    loader = packed(data, 4, tail=tail) if layout == "packed" else rf.Loader(data, 7, columns=PADDED, tail=tail)
    tuner = trainer(tmp_path, loader, gradient_accumulation_steps=len(loader))
    tuner.train()
    loss, stepped = one_at_a_time()
    assert len(tuner.seen) > 2
    assert losses(tuner) == [loss]
    assert weights(tuner.model) == stepped


def test_a_mask_sets_the_labels_of_padded_rows(tmp_path):
    masks = [[label != -100 for label in labels] for labels in LABELS]
    path = write(tmp_path / "a.parquet", {"input_ids": IDS, "completion_mask": masks})
    loader = rf.Loader(path, 64, columns=[PADDED[0], rf.Padded("completion_mask", multiple_of=8)])
    assert trainer(tmp_path, loader).evaluate(loader)["eval_loss"] == one_at_a_time()[0]


@pytest.mark.parametrize("settings", [{}, {"dataset_kwargs": {"skip_prepare_dataset": True}}])
def test_loaders_and_datasets_side_by_side(data, tmp_path, settings):
    rows, (loss, _) = datasets.Dataset.from_dict({"input_ids": IDS, "labels": LABELS}), one_at_a_time()
    for train in (rows, packed(data, 64)):
        both = {"loader": packed(data, 64), "rows": rows}
        tuner = trainer(tmp_path, train, both, per_device_eval_batch_size=64, **settings)
        for metrics in (tuner.evaluate(), tuner.evaluate(both)):
            assert [metrics["eval_loader_loss"], metrics["eval_rows_loss"]] == [loss, loss]
        assert np.isfinite(tuner.train().training_loss)


def run_on_a_rank(data, output, batch_size, checkpoint):
    loaders = packed(data, batch_size, shuffle=True, tail="pad"), packed(data, 3, tail="pad")
    settings = {"save_strategy": "steps", "save_steps": 1, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    tuner = trainer(output, *loaders, **settings)
    before = tuner.evaluate()["eval_loss"]
    tuner.train(checkpoint)
    batches = [[row for row in inputs["input_ids"].tolist() if any(row)] for inputs in tuner.seen]
    return batches, before, tuner.evaluate()["eval_loss"]


def test_a_resume_on_another_number_of_ranks(data, tmp_path):
    first = on_ranks(2, run_on_a_rank, data, tmp_path / "two", 2, None)
    later, before, after = run_on_a_rank(data, tmp_path / "one", 3, str(tmp_path / "two" / "checkpoint-1"))
    seen = [row for batches in (first[0][0][:2], first[1][0][:2], later) for batch in batches for row in batch]
    (everything,) = packed(data, 64)
    rows = sorted(everything["input_ids"].tolist())
    assert sorted(seen[: len(rows)]) == sorted(seen[len(rows) :]) == rows
    assert after < before
    assert first[0][1:] == first[1][1:]


def step_on_a_rank(data, output):
    loader = packed(data, 3, tail="pad")
    tuner = trainer(output, loader, gradient_accumulation_steps=len(loader))
    tuner.train()
    return losses(tuner), weights(tuner.model)


def test_two_ranks_give_the_loss_and_the_step_of_one_large_batch(data, tmp_path):
    loss, stepped = one_at_a_time()
    for logged, found in on_ranks(2, step_on_a_rank, data, tmp_path):
        assert logged == [loss]
        assert found == stepped


def test_mistakes_are_named(data, tmp_path):
    for name in "assistant_only_loss", "completion_only_loss":
        with pytest.raises(ValueError, match=f"Leave out {name}"):
            trainer(tmp_path, packed(data, 4), **{name: True})
    for name in "DPOTrainer", "KTOTrainer", "RewardTrainer", "GRPOTrainer":
        with pytest.raises(TypeError, match=f"only SFTTrainer can read a rowfeed Loader. Give {name}"):
            type("Other", (TrainerMixin, getattr(trl, name)), {})(make_model(), train_dataset=packed(data, 4))
    with pytest.warns(rf.RowfeedWarning, match="does not apply packing"):
        trainer(tmp_path, packed(data, 4), packing=True)
    with pytest.raises(ValueError, match="Leave shift=True out"):
        trainer(tmp_path, rf.Loader(rf.TokenDataset(data, SEQ_LEN, pack="whole", shift=True), 4)).train()
    with pytest.raises(ValueError, match="Read a TokenDataset, or give columns="):
        trainer(tmp_path, rf.Loader(data, 4)).train()
