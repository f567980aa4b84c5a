"""Completes a bucket's settings from the environment, as the cloud's own tools would.

obstore reads neither AWS's profiles nor the switches that forbid asking a metadata service.
"""

import configparser
import os
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from importlib.util import find_spec
from typing import Any

from rowfeed._storage.options import Settings, is_on

# Ways to credentials that obstore follows by itself, as options or as variables with AWS_ before them.
_AWS_SOURCES = (
    "access_key_id",
    "web_identity_token_file",
    "container_credentials_relative_uri",
    "container_credentials_full_uri",
)
_GOOGLE_SOURCES = ("service_account", "service_account_key", "application_credentials", "bearer_token")
_GOOGLE_DEFAULT_FILE = "~/.config/gcloud/application_default_credentials.json"


def completed(kind: str, bucket: str, settings: Settings) -> Settings:
    settings = replace(settings, config=dict(settings.config), client=dict(settings.client))
    if kind == "s3":
        _complete_aws_place(bucket, settings.config)
        _complete_aws_credentials(settings)
    elif kind == "gs":
        _complete_google(settings)
    endpoint = settings.config.get("endpoint") or settings.config.get("base_url") or ""
    if endpoint.startswith("http://"):
        settings.client.setdefault("allow_http", True)
    return settings


def _complete_aws_place(bucket: str, config: dict[str, Any]) -> None:
    if endpoint := config.get("endpoint") or _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"):
        config["endpoint"] = endpoint.rstrip("/")
    region = config.get("region") or _variable("AWS_REGION", "AWS_DEFAULT_REGION")
    if not region and not endpoint:
        from pyarrow import fs

        with suppress(OSError, AttributeError):
            region = fs.resolve_s3_region(bucket)
    config["region"] = region or "us-east-1"


def _complete_aws_credentials(settings: Settings) -> None:
    config = settings.config
    profile = config.pop("profile", None)
    if settings.credential_provider or is_on(config.get("skip_signature", os.environ.get("AWS_SKIP_SIGNATURE"))):
        return
    if ("access_key_id" in config) != ("secret_access_key" in config):
        raise ValueError("storage_options needs both an access key and its secret, or neither.")
    if "access_key_id" in config:
        # Given in the config, these keys would be joined by a token from the environment.
        settings.credential_provider = _Fixed(*(config.pop(name, None) for name in _Fixed.NAMES))
        return
    if any(name in config or (not profile and _variable(f"AWS_{name.upper()}")) for name in _AWS_SOURCES):
        return
    if find_spec("botocore"):
        settings.credential_provider = _from_botocore(profile)
        may_ask_metadata = False  # it has just done so
    else:
        settings.credential_provider = _from_credentials_file(profile or _variable("AWS_PROFILE"))
        may_ask_metadata = not is_on(os.environ.get("AWS_EC2_METADATA_DISABLED"))
    if not settings.credential_provider and not may_ask_metadata:
        config["skip_signature"] = settings.lacks_credentials = True


class _Fixed:
    NAMES = ("access_key_id", "secret_access_key", "session_token")

    def __init__(self, key: str, secret: str, token: str | None, expires_at: datetime | None = None) -> None:
        self._values = {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": expires_at}

    def __call__(self) -> dict[str, Any]:
        return self._values


def _from_botocore(profile: str | None) -> Any:
    """botocore knows single sign-on, assumed roles and credential processes, and renews what expires."""
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.session import Session

    try:
        source = Session(profile=profile).get_credentials()
        if source is None:
            return None
        source.get_frozen_credentials()
    except (BotoCoreError, ClientError) as error:
        raise ValueError(f"The AWS credentials cannot be loaded: {error}") from None

    def current() -> dict[str, Any]:
        frozen = source.get_frozen_credentials()
        # botocore renews them a quarter of an hour before they expire.
        return _Fixed(frozen.access_key, frozen.secret_key, frozen.token, datetime.now(UTC) + timedelta(minutes=9))()

    return current


def _from_credentials_file(profile: str | None) -> _Fixed | None:
    path = os.path.expanduser(_variable("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials")
    profiles = configparser.ConfigParser(interpolation=None)
    try:
        profiles.read(path)
        keys = profiles[profile or "default"]
        return _Fixed(keys["aws_access_key_id"], keys["aws_secret_access_key"], keys.get("aws_session_token"))
    except (KeyError, configparser.Error):
        if not profile:
            return None
    raise ValueError(f"{path} has no keys for the profile {profile!r}. For other kinds of profile, install botocore.")


def _complete_google(settings: Settings) -> None:
    config = settings.config
    emulator = _variable("STORAGE_EMULATOR_HOST")
    if emulator:
        config.setdefault("base_url", emulator if "://" in emulator else f"http://{emulator}")
    has_source = any(name in config or _variable(f"GOOGLE_{name.upper()}") for name in _GOOGLE_SOURCES)
    if has_source or settings.credential_provider:
        return
    no_metadata = is_on(os.environ.get("NO_GCE_CHECK"))
    if emulator or (no_metadata and not os.path.exists(os.path.expanduser(_GOOGLE_DEFAULT_FILE))):
        config.setdefault("skip_signature", True)


def _variable(*names: str) -> str | None:
    return next((os.environ[name] for name in names if os.environ.get(name)), None)
