"""Translates `storage_options` from the option names of fsspec, obstore or PyArrow into obstore's."""

import json
import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from rowfeed._runtime.arguments import suggestion, whole_number
from rowfeed._storage.retries import RetryPolicy

# Options that hold more options.
_NESTS = ("client_kwargs", "config_kwargs", "s3_additional_kwargs", "config", "client_options", "retry_config")
# These tune another client's buffers, listings or retries, which rowfeed does its own way.
_IGNORED = re.compile(
    r"(default_)?(block_size|cache_type|fill_cache)|use_listings_cache|listings_expiry_time|skip_instance_cache|"
    r"max_pool_connections|max_concurrency|signature_version|background_writes|retries|backoff|project(_id)?|"
    r"allow_bucket_(creation|deletion)|s3_allow_unsafe_rename"
)
_PREFIXES = re.compile(r"^(aws|google|azure_storage|azure)_")
_CLIENT = (
    *("allow_http", "allow_invalid_certificates", "connect_timeout", "default_headers", "user_agent"),
    *("http1_only", "http2_only", "http2_keep_alive_interval", "http2_keep_alive_timeout", "default_content_type"),
    *("http2_keep_alive_while_idle", "pool_idle_timeout", "pool_max_idle_per_host", "randomize_addresses"),
    *("proxy_url", "proxy_ca_certificate", "proxy_excludes", "root_certificate"),
)
_COMMON = {
    "headers": "default_headers",
    "anon": "skip_signature",
    "anonymous": "skip_signature",
    "endpoint_url": "endpoint",
    "endpoint_override": "endpoint",
}
_SYNONYMS = {
    "s3": {
        "key": "access_key_id",
        "access_key": "access_key_id",
        "username": "access_key_id",
        "secret": "secret_access_key",
        "secret_key": "secret_access_key",
        "password": "secret_access_key",
        "token": "session_token",
        "endpoint_url_s3": "endpoint",
        "region_name": "region",
        "default_region": "region",
        "profile_name": "profile",
        "requester_pays": "request_payer",
        "force_virtual_addressing": "virtual_hosted_style_request",
        "serversideencryption": "server_side_encryption",
        "ssekmskeyid": "sse_kms_key_id",
    },
    "gs": {"access_token": "bearer_token"},
    "az": {"sas_token": "sas_key"},
}
_SECONDS = {"ms": 0.001, "": 1, "s": 1, "sec": 1, "seconds": 1, "m": 60, "min": 60, "minutes": 60, "h": 3600}


@dataclass(repr=False)
class ObstoreSettings:
    """The arguments for one of obstore's stores."""

    config: dict[str, Any] = field(default_factory=dict)  # for the store
    client: dict[str, Any] = field(default_factory=dict)  # for its HTTP client
    credential_provider: Any = None
    login_advice: str = ""  # added to an error about credentials

    def go_anonymous(self, advice: str) -> None:
        """Send unsigned requests, which a public bucket accepts, since no credentials were found."""
        self.config["skip_signature"] = True
        self.login_advice = f"No credentials were found. {advice}"


def split_retry_options(options: Mapping[str, Any] | None) -> tuple[RetryPolicy, dict[str, Any]]:
    """Return the retry policy that the options ask for, and the options that are left for the client."""
    if options is not None and not isinstance(options, Mapping):
        raise TypeError(f"storage_options must be a dict, not a {type(options).__name__}.")
    retries, rest = RetryPolicy(), dict(options or {})
    for name in ("read_timeout", "request_timeout", "timeout"):
        if (value := rest.pop(name, None)) is not None:
            retries.timeout = _seconds(name, value, least=0.001)
    if (value := rest.pop("retry_timeout", None)) is not None:
        retries.retry_timeout = _seconds("retry_timeout", value, least=0)
    if (value := rest.pop("max_retries", None)) is not None:
        retries.max_retries = whole_number("max_retries", int(value) if isinstance(value, str) else value, minimum=0)
    return retries, rest


def obstore_settings(kind: str, options: Mapping[str, Any] | None) -> tuple[RetryPolicy, ObstoreSettings]:
    """Translate the options for a store of kind "s3", "gs", "az" or "http". obstore will refuse unknown names."""
    retries, rest = split_retry_options(_flattened(options) if isinstance(options, Mapping) else options)
    synonyms = _COMMON | _SYNONYMS.get(kind, {})
    config = {synonyms.get(name, name): value for name, value in rest.items() if not _IGNORED.fullmatch(name)}
    client = {name: config.pop(name) for name in _CLIENT if name in config}
    if "connect_timeout" in client:
        client["connect_timeout"] = timedelta(seconds=_seconds("connect_timeout", client["connect_timeout"], 0.001))
    verify = config.pop("verify", config.pop("tls_ca_file_path", True))
    if verify is False:
        client["allow_invalid_certificates"] = True
    elif verify is not True:
        with open(verify, "rb") as certificates:
            client["root_certificate"] = certificates.read()
    use_tls = config.pop("use_ssl", True)
    scheme = config.pop("scheme", "https" if use_tls else "http")
    if "://" not in config.get("endpoint", "://"):
        config["endpoint"] = f"{scheme}://{config['endpoint']}"
    if kind == "s3" and isinstance(config.get("s3"), Mapping) and (style := config.pop("s3").get("addressing_style")):
        config.setdefault("virtual_hosted_style_request", style == "virtual")
    if kind == "gs":
        _read_google_options(config)
    provider = config.pop("credential_provider", None)
    return retries, ObstoreSettings(config, client, provider)


def unknown_option(name: str, known: Collection[str] = ()) -> ValueError:
    choices = [*known, *_CLIENT, *_COMMON, "timeout", "retry_timeout", "max_retries"]
    return ValueError(
        f"storage_options has the unknown key {name!r}.{suggestion(name, choices)} For another client's own options, "
        "make its filesystem and pass that as filesystem=."
    )


def is_on(value: Any) -> bool:
    return str(value).lower() in ("true", "1", "yes", "on")


def variable(*names: str) -> str | None:
    """Return the value of the first of these environment variables that is set."""
    return next((os.environ[name] for name in names if os.environ.get(name)), None)


def _flattened(options: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in options.items():
        if name in _NESTS and isinstance(value, Mapping):
            flat = _flattened(value) | flat
        elif value is not None:
            flat[_PREFIXES.sub("", str(name).lower())] = value
    return flat


def _read_google_options(config: dict[str, Any]) -> None:
    if "endpoint" in config:
        config["base_url"] = config.pop("endpoint")
    # gcsfs's `token` is a method, a key, or the path of a key.
    token = config.pop("token", "google_default")
    if token == "anon":
        config["skip_signature"] = True
    elif isinstance(token, Mapping):
        config["service_account_key"] = json.dumps(dict(token))
    elif str(token).endswith(".json"):
        config["application_credentials"] = str(token)
    elif token not in ("google_default", "cloud"):
        config["bearer_token"] = token


def _seconds(name: str, value: Any, least: float) -> float:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(value, str) and (match := re.fullmatch(rf"(\d+\.?\d*) *({'|'.join(_SECONDS)})", value.strip())):
        seconds = float(match[1]) * _SECONDS[match[2]]
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not least <= seconds < 1e9:
        raise ValueError(f"{name} in storage_options must be a number of seconds, such as 30 or '30s', not {value!r}.")
    return float(seconds)
