"""Finds the endpoint, region and credentials of an S3 bucket."""

import configparser
import os
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rowfeed._storage.client import without_secrets
from rowfeed._storage.options import ObstoreSettings, is_on, variable

Provider = Callable[[], dict[str, Any]]

_INSTALL = "`pip install 'rowfeed[s3]'`"
# obstore follows these by itself, as options or as variables with AWS_ before them.
_ROLE_SOURCES = ("web_identity_token_file", "container_credentials_relative_uri", "container_credentials_full_uri")
# botocore renews keys at least ten minutes before they expire. obstore's default would keep them for thirty.
_KEYS_KEPT = timedelta(minutes=9)


def complete(bucket: str, settings: ObstoreSettings) -> None:
    config = settings.config
    profile = config.pop("profile", None)
    try:
        from botocore.session import Session
    except ImportError:
        session = None
    else:
        session = Session(profile=profile)
    _complete_address(bucket, settings, _profile_options(session) if session else {})

    config["skip_signature"] = is_on(config.get("skip_signature", variable("AWS_SKIP_SIGNATURE")))
    if settings.credential_provider or config["skip_signature"]:
        return
    if ("access_key_id" in config) != ("secret_access_key" in config):
        raise ValueError("storage_options needs both an access key and its secret, or neither.")
    if "access_key_id" in config:
        # Left in the config, these keys would be joined by a session token from the environment.
        keys = config.pop("access_key_id"), config.pop("secret_access_key"), config.pop("session_token", None)
        settings.credential_provider = lambda: _credential(*keys)
    elif any(name in config for name in _ROLE_SOURCES) or (variable("AWS_ACCESS_KEY_ID") and not profile):
        return
    elif session:
        settings.credential_provider = _botocore_provider(session)
        if not settings.credential_provider:
            settings.go_anonymous("Run `aws configure` or `aws sso login`, or set AWS_PROFILE")
    else:
        _complete_without_botocore(settings, profile)


def with_bucket_in_host(endpoint: str, bucket: str) -> str:
    """Return the endpoint for virtual-hosted requests. Unlike AWS's own clients, obstore does not add the bucket."""
    url = urlsplit(endpoint)
    if url.netloc.startswith(f"{bucket}.") or url.path.endswith(f"/{bucket}"):
        return endpoint
    if re.fullmatch(r"[0-9.]+|.*:.*", url.hostname or ""):
        return f"{endpoint}/{bucket}"  # an IP address has no subdomains
    return url._replace(netloc=f"{bucket}.{url.netloc}").geturl()


def _complete_address(bucket: str, settings: ObstoreSettings, profile: dict[str, Any]) -> None:
    config = settings.config
    endpoint = config.get("endpoint") or variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    if endpoint := endpoint or profile.get("endpoint"):
        config["endpoint"] = endpoint.rstrip("/")
    region = config.get("region") or variable("AWS_REGION", "AWS_DEFAULT_REGION") or profile.get("region")
    if not region and not endpoint:
        from pyarrow import fs

        with suppress(OSError, AttributeError):
            region = fs.resolve_s3_region(bucket)
    config["region"] = region or "us-east-1"
    is_virtual = variable("AWS_VIRTUAL_HOSTED_STYLE_REQUEST") or profile.get("addressing_style") == "virtual"
    config["virtual_hosted_style_request"] = is_on(config.get("virtual_hosted_style_request", is_virtual))
    if bundle := profile.get("ca_bundle"):
        settings.client.setdefault("root_certificate", Path(bundle).expanduser().read_bytes())


def _profile_options(session: Any) -> dict[str, Any]:
    from botocore.configprovider import ConfiguredEndpointProvider
    from botocore.exceptions import BotoCoreError

    try:
        options = {name: session.get_config_variable(name) for name in ("region", "ca_bundle")}
        if not session.get_config_variable("ignore_configured_endpoint_urls"):
            endpoints = ConfiguredEndpointProvider(session.full_config, session.get_scoped_config(), "s3")
            options["endpoint"] = endpoints.provide()
        return options | {"addressing_style": (session.get_config_variable("s3") or {}).get("addressing_style")}
    except BotoCoreError:
        # A broken profile is reported only if the credentials have to come from it.
        return {}


def _botocore_provider(session: Any) -> Provider | None:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        if (source := session.get_credentials()) is None:
            return None
        source.get_frozen_credentials()
    except (BotoCoreError, ClientError, ValueError) as error:
        raise ValueError(f"The AWS credentials cannot be loaded: {without_secrets(str(error))}") from None
    try:
        from obstore.auth.boto3 import Boto3CredentialProvider
    except ImportError:
        # s3fs installs botocore without boto3.
        return lambda: (
            _credential(*source.get_frozen_credentials()[:3]) | {"expires_at": datetime.now(UTC) + _KEYS_KEPT}
        )
    provider: Provider = Boto3CredentialProvider(session, ttl=_KEYS_KEPT)
    return provider


def _complete_without_botocore(settings: ObstoreSettings, profile: str | None) -> None:
    if not profile and any(variable(f"AWS_{name.upper()}") for name in _ROLE_SOURCES):
        # Without a token file, obstore would pass over this address and take the machine's role instead.
        if variable("AWS_CONTAINER_CREDENTIALS_FULL_URI") and not variable(
            "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE",
            "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
            "AWS_WEB_IDENTITY_TOKEN_FILE",
        ):
            raise ImportError(f"AWS_CONTAINER_CREDENTIALS_FULL_URI needs boto3. Install it with {_INSTALL}.")
        return
    profile = profile or variable("AWS_PROFILE")
    path = os.path.expanduser(variable("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials")
    profiles = configparser.ConfigParser(interpolation=None)
    try:
        profiles.read(path)
        section = profiles[profile or "default"]
        keys = section["aws_access_key_id"], section["aws_secret_access_key"], section.get("aws_session_token")
    except (KeyError, configparser.Error):
        if profile:
            problem = f"{path} has no keys for the profile {profile!r}. For other kinds of profile, run {_INSTALL}."
            raise ValueError(problem) from None
        if is_on(variable("AWS_EC2_METADATA_DISABLED")):
            settings.go_anonymous(f"To use every login that the AWS CLI knows, run {_INSTALL}")
    else:
        settings.credential_provider = lambda: _credential(*keys)


def _credential(key: str, secret: str, token: str | None) -> dict[str, Any]:
    return {"access_key_id": key, "secret_access_key": secret, "token": token, "expires_at": None}
