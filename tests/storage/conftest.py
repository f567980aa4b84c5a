import os

import pytest

_SWITCHES = ("AWS_EC2_METADATA_DISABLED",)


@pytest.fixture(autouse=True)
def _no_ambient_logins(monkeypatch, tmp_path):
    """Hide the logins of whoever runs the tests."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "AZURE_", "IDENTITY_", "MSI_", "HF_TOKEN")) and name not in _SWITCHES:
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
