"""The flags that every job's command takes."""

import argparse
import json
from typing import Any

from rowfeed._jobs.options import ENGINES


def add_job_flags(parser: argparse.ArgumentParser, can_append: bool = False) -> None:
    group = parser.add_argument_group("running the job")
    group.add_argument("--processes", type=int, metavar="N", help="tasks at once (default: one for each core)")
    group.add_argument("--worker-id", "--worker_id", type=int, metavar="I", help="this worker's number, from 0")
    group.add_argument(
        "--num-workers", "--num_workers", type=int, default=1, metavar="N", help="how many workers share the job"
    )
    group.add_argument("--engine", choices=ENGINES, default="local", help="where tasks run (default: local)")
    group.add_argument("--ray-options", type=json_object, metavar="JSON", help="for each Ray task, such as num_gpus")
    group.add_argument("--overwrite", action="store_true", help="delete the job's earlier work, and start over")
    if can_append:
        group.add_argument(
            "--append", action="store_true", help="keep the finished output, and do only new input files"
        )
    group.add_argument("--storage-options", type=json_object, metavar="JSON", help="settings of an object store")
    group.add_argument("--quiet", action="store_true", help="show no progress")


def job_arguments(options: argparse.Namespace) -> dict[str, Any]:
    """Return the flags as the keyword arguments of `JobOptions`, and so of every job's function."""
    if options.worker_id is None and options.num_workers > 1:
        raise ValueError(f"--num-workers {options.num_workers} needs --worker-id. To use more cores, give --processes.")
    names = ("processes", "num_workers", "engine", "ray_options", "overwrite", "append", "storage_options")
    same = {name: getattr(options, name) for name in names if name in options}
    return {**same, "worker_id": options.worker_id or 0, "progress": not options.quiet}


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        # The text is not repeated, since it may hold a key.
        raise argparse.ArgumentTypeError("""expected a JSON object, such as '{"name": "value"}'""")
    return value
