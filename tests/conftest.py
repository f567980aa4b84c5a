import os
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

pytest.register_assert_rewrite("support", "resuming")
pytest_plugins = ["s3_support", "tokenizer_support", "text_support"]


@pytest.fixture(scope="session")
def corpus():
    """A folder of real files from many writers. docs/development.md says what it holds."""
    if not os.environ.get("ROWFEED_CORPUS"):
        pytest.skip("ROWFEED_CORPUS is not set")
    return Path(os.environ["ROWFEED_CORPUS"])
