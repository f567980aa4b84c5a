"""Train a classifier on a table with nulls and categories, save it, score all rows, and answer one request.

With no arguments, it makes up monthly records of loans. For real ones:

    python examples/tabular.py --data performance.parquet --target current_loan_delinquency_status \\
        --by loan_id --numbers interest_rate current_actual_upb loan_age --categories servicer mod_flag
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

import rowfeed as rf

ROUNDS, STEPS, BATCH_SIZE, EMBEDDING_WIDTH = 4, 100, 256, 4


def generate(folder: Path) -> None:
    """A year of 5,000 loans. A loan's months are nearly alike, so a split by rows would leak."""
    rng, loans = np.random.default_rng(0), 5000
    rate, income, region = rng.normal(5, 1, loans), rng.normal(60_000, 15_000, loans), rng.integers(5, size=loans)
    score, unscored = rng.integers(500, 850, loans), rng.random(loans) < 0.2
    risk = rate - 5 - (income - 60_000) / 20_000 + np.where(unscored, 1, (675 - score) / 100) + (region == 3) * 2
    for month in range(1, 13):
        table = {
            "loan_id": np.arange(loans),
            "rate": rate,
            "income": pa.array(income, mask=rng.random(loans) < 0.1),
            "score": pa.array(score, mask=unscored),
            "region": pa.array(np.array(["north", "east", "south", "west", "centre"])[region], mask=region == 4),
            "channel": rng.choice(["bank", "broker", "online"], loans),
            "late": pa.array(risk + rng.logistic(size=loans) > 1.5, mask=rng.random(loans) < 0.02),
        }
        (folder / f"month={month}").mkdir(parents=True)
        pq.write_table(pa.table(table), folder / f"month={month}" / "part-0.parquet")


class Model(torch.nn.Module):
    def __init__(self, features: rf.Features) -> None:
        super().__init__()
        tables = [torch.nn.Embedding(size, EMBEDDING_WIDTH) for size in features.sizes.get("categories", [])]
        self.embeddings = torch.nn.ModuleList(tables)
        width = 2 * len(features["numbers"].names) + EMBEDDING_WIDTH * len(tables)
        self.layers = torch.nn.Sequential(torch.nn.Linear(width, 32), torch.nn.ReLU(), torch.nn.Linear(32, 1))

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        # That a value is missing often says something, so the mask is a feature too.
        inputs = [batch["numbers"].nan_to_num(), batch["numbers_mask"].float()]
        inputs += [embed(batch["categories"][:, place]) for place, embed in enumerate(self.embeddings)]
        return self.layers(torch.cat(inputs, dim=1))[:, 0]


def loss_of(logits: torch.Tensor, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    return torch.nn.functional.binary_cross_entropy_with_logits(logits, (batch["target"] > 0).float())


def train(path: str | Path, target: str, by: str, numbers: list[str], categories: list[str], saved: Path) -> None:
    labelled = rf.ParquetDataset(path, where=pc.field(target).is_valid())
    training, held_out = labelled.split(0.2, by=by, seed=0)
    if not len(training) or not len(held_out):
        raise ValueError(f"There are too few values of {by!r} with a {target!r} to hold some out.")
    print(f"Training on {len(training):,} rows, and holding out {len(held_out):,} with other values of {by!r}.")

    # Everything that is learnt from the data comes from the training rows alone.
    moments = training.describe(numbers)
    specs = {
        "numbers": rf.Stack(numbers, dtype="float32", fill=moments.mean, mask=True, mean=moments.mean, std=moments.std)
    }
    if categories:
        specs["categories"] = rf.Stack(
            [rf.Category(name, vocabulary=training.vocabulary(name, min_count=5)) for name in categories]
        )
    features = rf.Features(training, specs)
    columns = {**features, "target": rf.Column(target, dtype="float32")}

    torch.manual_seed(0)
    model = Model(features)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    with (
        rf.Loader(training, BATCH_SIZE, columns=columns, shuffle=True) as loader,
        rf.Loader(held_out, 8192, columns=columns) as checker,
    ):
        share = sum((batch["target"] > 0).sum() for batch in checker) / len(held_out)
        guess = torch.special.entr(share) + torch.special.entr(1 - share)
        print(f"Guessing that {share:.1%} are positive has held-out loss {guess:.4f}")
        for number in range(1, ROUNDS + 1):
            for batch in loader.steps(STEPS):
                optimizer.zero_grad()
                loss_of(model(batch), batch).backward()
                optimizer.step()
            with torch.no_grad():
                total = sum(loss_of(model(batch), batch) * len(batch["target"]) for batch in checker)
            print(f"round {number}: held-out loss {total / len(held_out):.4f}")
    features.save(saved / "features.json")
    torch.save(model.state_dict(), saved / "weights.pt")


def load_model(saved: Path) -> Model:
    model = Model(rf.Features.load(saved / "features.json"))
    model.load_state_dict(torch.load(saved / "weights.pt"))
    return model.eval()


def score(batch: dict[str, np.ndarray], model: Model) -> dict[str, torch.Tensor]:
    with torch.no_grad():
        return {"score": model({key: torch.from_numpy(array) for key, array in batch.items()}).sigmoid()}


def predict(path: str | Path, by: str, saved: Path, output: Path) -> None:
    """Use only what was saved: first on all rows, and then on one, as a server would."""
    features, setup = rf.Features.load(saved / "features.json"), partial(load_model, saved)
    rf.preprocess(path, output, columns=features, fn=score, setup=setup, keep=[by], processes=0, progress=False)
    scores = rf.ParquetDataset(output)
    print(f"Scored {len(scores):,} rows. The first has the score {scores.head(1)['score'][0].as_py():.4f}")

    request = rf.ParquetDataset(path).head(1).to_pylist()
    print(f"As a request, it has the score {score(features(request), setup())['score'].item():.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", help="a Parquet file, folder or glob; the default is generated data")
    parser.add_argument("--target", default="late", help="predict whether this column is above 0")
    parser.add_argument("--by", default="loan_id", help="rows with one value of this column stay on one side")
    parser.add_argument("--numbers", nargs="+", default=["rate", "income", "score", "month"], metavar="NAME")
    parser.add_argument("--categories", nargs="*", default=["region", "channel"], metavar="NAME")
    options = parser.parse_args()
    torch.set_num_threads(1)
    try:
        with tempfile.TemporaryDirectory() as folder:
            data, saved = options.data or Path(folder, "data"), Path(folder, "model")
            if not options.data:
                generate(data)
            train(data, options.target, options.by, options.numbers, options.categories, saved)
            predict(data, options.by, saved, Path(folder, "scores"))
    except (rf.Error, ValueError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
