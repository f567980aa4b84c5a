"""Under either trainer, a batch has the loss of its documents alone, or training is refused."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
from rank_support import on_ranks
from tokenizer_support import END, tiny_tokenizer

import rowfeed as rf

trl = pytest.importorskip("trl")

import torch  # noqa: E402
import transformers  # noqa: E402

from rowfeed.transformers import TrainerMixin  # noqa: E402

IDS = [np.random.default_rng(size).integers(2, 60, size).tolist() for size in (5, 6, 4, 7, 3, 8)]
LABELS = [[-100, -100, *ids[2:]] for ids in IDS]
TABLE = pa.table(
    {"input_ids": IDS, "labels": LABELS}, pa.schema(dict.fromkeys(["input_ids", "labels"], pa.list_(pa.int32())))
)
PADDED = [rf.Padded("input_ids", mask="attention_mask"), rf.Padded("labels")]
SIZES = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2}
SETTINGS = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
KEEP_APART = {
    "llama": {},
    "gpt2": {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0},
    "mixtral": {"num_local_experts": 4, "router_aux_loss_coef": 0.0},
    "gemma3_text": {"head_dim": 8, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_vl": {"head_dim": 8, "rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
}
# LFM2 and Mamba have kernels for packed rows only on GPUs, if at all.
LEAK = {"lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8}, "bloom": {}, "mamba": {}}


def make_model(family="llama", spread=0.5):
    """With large weights, what a token attends to shows in the loss."""
    torch.manual_seed(0)
    sizes = SIZES | (KEEP_APART | LEAK)[family] | {"initializer_range": spread}
    if family == "qwen3_vl":
        vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 16}
        config = transformers.Qwen3VLConfig(text_config=sizes, vision_config=vision | {"deepstack_visual_indexes": []})
        return transformers.Qwen3VLForConditionalGeneration(config)
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes))


def make_trainer(kind, output, model, loader, **settings):
    base, arguments = (
        (trl.SFTTrainer, trl.SFTConfig) if kind == "sft" else (transformers.Trainer, transformers.TrainingArguments)
    )
    settings = arguments(str(output), **SETTINGS | {"max_steps": 1, "learning_rate": 0} | settings)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tiny_tokenizer(), eos_token=END)
    return type("Trainer", (TrainerMixin, base), {})(model, settings, None, loader, loader, processing_class=tokenizer)


@pytest.fixture(params=["plain", "sft"])
def trainer(request, tmp_path):
    return lambda *arguments, **settings: make_trainer(request.param, tmp_path, *arguments, **settings)


def packed(batch_size=8, **options):
    return rf.Loader(rf.TokenDataset(TABLE, 12, pack="whole"), batch_size, **options)


def loss_alone(model, count=None):
    pairs = list(zip(IDS, LABELS, strict=True))[:count]
    losses = [model(input_ids=torch.tensor([ids]), labels=torch.tensor([labels])).loss.item() for ids, labels in pairs]
    return pytest.approx(np.average(losses, weights=[len(ids) - 2 for ids, _ in pairs]), rel=1e-4)


def assert_has_the_loss_alone(tuner):
    expected = loss_alone(tuner.model)
    assert tuner.evaluate()["eval_loss"] == expected
    assert tuner.train().training_loss == expected


@pytest.mark.parametrize("family", KEEP_APART)
def test_packed_documents_have_their_loss_alone(trainer, family):
    assert_has_the_loss_alone(trainer(make_model(family), packed(tail="pad")))


@pytest.mark.parametrize("family", LEAK)
def test_a_model_that_mixes_documents_is_refused_and_both_repairs_work(trainer, family):
    # Even the faint leak of an untrained model is found.
    tuner = trainer(make_model(family, spread=0.02), packed())
    for run in tuner.evaluate, tuner.train:
        with pytest.raises(ValueError, match="cannot keep packed documents apart.*Padded.*leave position_ids out"):
            run()
    assert_has_the_loss_alone(trainer(make_model(family), rf.Loader(TABLE, 8, columns=PADDED)))
    assert trainer(make_model(family), packed(columns=["input_ids", "labels"])).train().training_loss > 0


def test_half_precision_neither_hides_a_leak_nor_makes_one_up(trainer):
    trainer(make_model("mixtral").bfloat16(), packed()).evaluate()
    with pytest.raises(ValueError, match="cannot keep packed documents apart"):
        trainer(make_model("bloom", spread=0.02).bfloat16(), packed()).evaluate()


@pytest.fixture
def flash_model(monkeypatch):
    """A model on transformers' own path to flash attention, whose two GPU kernels are replaced by PyTorch's."""

    def dense(query, key, value, **_):
        heads_first = (each.transpose(1, 2) for each in (query, key, value))
        return torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True).transpose(1, 2)

    def by_document(query, key, value, cu_seqlens_q, **_):
        spans = [slice(start, stop) for start, stop in pairwise(cu_seqlens_q.tolist()) if start < stop]
        return torch.cat([dense(query[None, span], key[None, span], value[None, span])[0] for span in spans])

    kernels = (dense, by_document, None, None, None), (lambda **_: {}, None)
    monkeypatch.setattr(transformers.modeling_flash_attention_utils, "lazy_import_flash_attention", lambda *_: kernels)
    model = make_model()
    model.config._attn_implementation = "flash_attention_2"
    return model


def test_flash_attention_keeps_documents_apart_in_several_rows(trainer, flash_model):
    assert_has_the_loss_alone(trainer(flash_model, packed()))


def test_a_loop_of_ones_own(flash_model):
    keys = ["input_ids", "labels", "position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"]
    (batch,), (positions_only,) = packed(columns=keys), packed()
    for model in flash_model, make_model():
        assert model(**batch, use_cache=False).loss.item() == loss_alone(model)
    labels = rf.Padded("labels", value=-100, dtype="int64", mask=False)
    (padded,) = rf.Loader(TABLE, 8, columns=[PADDED[0], labels])
    assert model(**padded).loss.item() == loss_alone(model)
    assert flash_model(**positions_only, use_cache=False).loss.item() != loss_alone(flash_model)


@pytest.mark.parametrize(
    "columns",
    [
        PADDED,
        [PADDED[0], rf.Padded("labels", mask=False)],
        [rf.Padded("input_ids"), rf.Padded("labels")],
        [rf.Padded("input_ids", mask="real", side="left"), rf.Padded("labels", mask=False, side="left")],
        [rf.Padded("input_ids", mask=False), rf.Padded("labels", mask=False, value=-100)],
    ],
)
def test_padding_is_not_learned(trainer, columns):
    assert_has_the_loss_alone(trainer(make_model(), rf.Loader(TABLE, 8, columns=columns, tail="pad")))


def test_the_padding_of_a_decoders_labels_is_not_learned(tmp_path):
    config = transformers.T5Config(vocab_size=64, d_model=8, d_ff=8, num_layers=1, decoder_start_token_id=0)
    model, rows = transformers.T5ForConditionalGeneration(config), pa.table({"input_ids": IDS[::-1], "labels": IDS})
    losses = [
        make_trainer("plain", tmp_path, model, rf.Loader(rows, 8, columns=[PADDED[0], labels])).evaluate()["eval_loss"]
        for labels in (rf.Padded("labels"), rf.Padded("labels", mask=False, value=-100))
    ]
    assert losses[0] == losses[1]


def test_rows_that_were_stored_packed_keep_their_positions(trainer):
    def joined(lists):
        return [lists[0] + lists[1] + lists[2], lists[3] + lists[4], lists[5]]

    columns = {"input_ids": IDS, "loss_mask": [[label != -100 for label in each] for each in LABELS]}
    columns |= {"labels": IDS, "position_ids": [list(range(len(ids))) for ids in IDS]}
    rows = pa.table({name: joined(lists) for name, lists in columns.items()})
    specs = [*PADDED, rf.Padded("position_ids"), rf.Padded("loss_mask")]
    assert_has_the_loss_alone(trainer(make_model(), rf.Loader(rows, 8, columns=specs)))


def test_a_row_without_labels_is_no_loss_of_zero(trainer):
    rows = pa.table({"input_ids": IDS[:2], "labels": [LABELS[0], [-100] * len(IDS[1])]})
    tuner = trainer(make_model(), rf.Loader(rows, 1, columns=PADDED), logging_nan_inf_filter=False)
    assert tuner.evaluate()["eval_loss"] == loss_alone(tuner.model, 1)


def losses_on_a_rank(output):
    tuner = make_trainer("plain", output, make_model(), packed(tail="pad"), logging_steps=1)
    # One rank's batch is all padding.
    one_row = tuner.evaluate(rf.Loader(TABLE[:1], 2, columns=PADDED, tail="pad"))["eval_loss"]
    trained = tuner.train().training_loss
    tuner.model._tp_size = 2  # as from_pretrained(tp_plan=) sets it
    return one_row, trained, tuner.evaluate(packed(world_size=1))["eval_loss"]


def test_a_plain_trainers_losses_on_two_ranks(tmp_path):
    expected = loss_alone(make_model(), 1), loss_alone(make_model()), loss_alone(make_model())
    assert on_ranks(2, losses_on_a_rank, tmp_path) == [expected] * 2


def test_parallelism_that_loses_the_boundaries_is_refused(trainer, flash_model):
    for method, model, rows in ("cp", make_model(), 1), ("sp", make_model(), 1), ("sp", flash_model, 2):
        tuner = trainer(model, packed(rows))
        setattr(tuner, f"get_{method}_size", lambda: 2)
        with pytest.raises(ValueError, match="parallelism .*packed documents apart"):
            tuner.evaluate()
    assert next(iter(tuner.get_eval_dataloader(packed(1)))).keys() == {
        "input_ids",
        "labels",
        "position_ids",
        "use_cache",
    }


def test_what_would_be_learned_wrongly_is_refused(trainer):
    unmasked = [rf.Padded(name, mask=False) for name in ("input_ids", "labels")]
    unlike = {"input_ids": PADDED[0], "labels": PADDED[1], "loss_mask": rf.Padded("labels", length=3)}
    for family, loader, message in [
        ("gpt2", rf.Loader(rf.TokenDataset(TABLE, 12, pack="whole", shift=True), 8), "Leave shift=True out"),
        ("llama", rf.Loader(TABLE, 8, columns=unmasked), r"Give Padded\('labels', value=-100\)"),
        ("llama", rf.Loader(TABLE, 8, columns=unlike), "loss_mask must have the shape of the labels"),
        ("llama", packed(columns=["input_ids", "labels", "cu_seqlens"]), "kept apart by position_ids"),
    ]:
        with pytest.raises(ValueError, match=message):
            trainer(make_model(family), loader).train()
