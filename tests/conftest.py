import gc
import os
import re
import signal
from pathlib import Path

import pytest

# No test may ask a cloud's metadata service or send telemetry. Subprocesses inherit these.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    DO_NOT_TRACK="1",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
)
for _name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
    os.environ.pop(_name, None)
# A shell's background jobs ignore Ctrl-C, which some tests send.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest.register_assert_rewrite("support", "resuming")
pytest_plugins = ["s3_support", "tokenizer_support", "text_support"]


def _fail_for_a_missing_library(report):
    """In CI every library is installed, so a skip for one would hide tests that never run."""
    if report.skipped and isinstance(report.longrepr, tuple) and os.environ.get("CI", "").lower() in ("true", "1"):
        reason = report.longrepr[2]
        if re.search("could not import|not installed|No module named", reason):
            report.outcome, report.longrepr = "failed", f"In CI, no test may skip for a missing library. {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_for_a_missing_library((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_for_a_missing_library((yield))


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """Trainers collect garbage at each start, which takes a second if it must visit all imported libraries."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def corpus():
    """A folder of real files from many writers. docs/development.md says what it holds."""
    if not os.environ.get("ROWFEED_CORPUS"):
        pytest.skip("ROWFEED_CORPUS is not set")
    return Path(os.environ["ROWFEED_CORPUS"])
