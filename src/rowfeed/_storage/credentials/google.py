"""Finds the credentials of a bucket in Google Cloud Storage."""

import json
import os

from rowfeed._storage.client import without_secrets
from rowfeed._storage.options import ObstoreSettings, is_on, variable

_INSTALL = "`pip install 'rowfeed[gcs]'`"
_LOG_IN = "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS"
# obstore uses these by itself, as options or as variables with GOOGLE_ before them.
_KEYS = ("service_account", "service_account_path", "service_account_key", "bearer_token")
_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]


def complete(bucket: str, settings: ObstoreSettings) -> None:
    config = settings.config
    if emulator := variable("STORAGE_EMULATOR_HOST"):
        config.setdefault("base_url", emulator if "://" in emulator else f"http://{emulator}")
    if settings.credential_provider or any(name in config or variable(f"GOOGLE_{name.upper()}") for name in _KEYS):
        return
    file = config.get("application_credentials") or variable("GOOGLE_APPLICATION_CREDENTIALS")
    if is_on(config.get("skip_signature", variable("GOOGLE_SKIP_SIGNATURE") or bool(emulator and not file))):
        # Without a token, obstore would still read the file of credentials, and refuse the kinds that it lacks.
        config.update(skip_signature=True, bearer_token="unused")
        return
    gcloud = os.path.expanduser(variable("CLOUDSDK_CONFIG") or "~/.config/gcloud")
    if not file and os.path.exists(login := os.path.join(gcloud, "application_default_credentials.json")):
        file = login
    if not file and is_on(variable("NO_GCE_CHECK")):
        settings.go_anonymous(_LOG_IN)
        return
    obstore_reads_it = not file or _type_of(file) in ("service_account", "authorized_user")
    if obstore_reads_it and "application_credentials" in config:
        return
    try:
        _use_google_auth(settings, file)
    except ImportError:
        if not obstore_reads_it:
            raise ImportError(f"The credentials in {file} need google-auth. Install it with {_INSTALL}.") from None
        if file:
            config["application_credentials"] = file


def _use_google_auth(settings: ObstoreSettings, file: str | None) -> None:
    import google.auth
    import google.auth.transport.requests
    from google.auth.credentials import with_scopes_if_required
    from google.auth.exceptions import DefaultCredentialsError, GoogleAuthError
    from obstore.auth.google import GoogleCredentialProvider

    given = settings.config.get("application_credentials")
    try:
        # Given the scopes at once, google-auth would ask another service for a project's name, which is not needed.
        credentials, _ = google.auth.load_credentials_from_file(given) if given else google.auth.default()
        provider = GoogleCredentialProvider(with_scopes_if_required(credentials, _SCOPES))
        provider()
    except (GoogleAuthError, ValueError) as error:
        if file or not isinstance(error, DefaultCredentialsError):
            problem = without_secrets(str(error)).rstrip(".")
            raise ValueError(f"The Google credentials cannot be loaded: {problem}. {_LOG_IN}.") from None
        settings.go_anonymous(_LOG_IN)
    else:
        settings.credential_provider = provider


def _type_of(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return str(json.load(file)["type"])
    except (OSError, ValueError, LookupError, TypeError):
        raise ValueError(f"{path} is not a readable file of Google credentials. {_LOG_IN}.") from None
