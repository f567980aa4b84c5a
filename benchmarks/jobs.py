"""`preprocess`: how it scales to two processes, what it costs for each item, and how long a rerun takes."""

import tempfile
from pathlib import Path

from measuring import paired, report, seconds

import rowfeed as rf


class Items:
    def __init__(self, count: int, work: int) -> None:
        self.count, self.work = count, work

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, int]:
        return {"id": index, "sum": sum(number * index for number in range(self.work))}


def run(items: Items, processes: int, argument: str = "output", folder: Path | None = None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        summary = rf.preprocess(items, processes=processes, progress=False, **{argument: folder or scratch})
    assert summary.totals["items"] == len(items)


def main() -> None:
    slow, quick = Items(1000, 300_000), Items(1_000_000, 0)
    report(
        "Two processes over one, on CPU-bound items", paired(lambda: run(slow, 1), lambda: run(slow, 2), 3), least=1.8
    )
    bare = seconds(lambda: [quick[index] and None for index in range(len(quick))])
    for argument, what in ("checkpoint", "receipts only"), ("output", "writing Parquet"):
        cost = seconds(lambda argument=argument: run(quick, 1, argument)) - bare
        report(f"The runner's time for each item, in one process, {what}", cost / len(quick) * 1e6, "µs", most=20)
    with tempfile.TemporaryDirectory() as scratch:
        run(quick, 2, folder=Path(scratch))
        report(
            "Rerunning a finished job of 977 tasks", seconds(lambda: run(quick, 2, folder=Path(scratch))), "s", most=2
        )


if __name__ == "__main__":
    main()
