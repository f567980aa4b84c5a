"""Finds the account and credentials of a container in Azure Blob Storage."""

from typing import Any

from rowfeed._storage.options import ObstoreSettings, is_on, variable

# obstore uses these by itself, as options or as variables with AZURE_ or AZURE_STORAGE_ before them.
_SOURCES = (
    *("account_key", "access_key", "master_key", "sas_key", "sas_token", "token", "bearer_token", "client_secret"),
    *("federated_token_file", "msi_endpoint", "identity_endpoint", "msi_resource_id", "object_id"),
    *("credential_type", "fabric_session_token"),
)
_SWITCHES = ("skip_signature", "use_emulator", "use_azure_cli")
_CONNECTION_FIELDS = {
    "accountname": "account_name",
    "accountkey": "account_key",
    "sharedaccesssignature": "sas_key",
    "blobendpoint": "endpoint",
    "usedevelopmentstorage": "use_emulator",
}


def complete(container: str, settings: ObstoreSettings) -> None:
    config = settings.config
    # abfss://container@account.dfs.core.windows.net names its account.
    account = container.partition("@")[2].partition(".")[0] or config.get("account_name")
    if text := config.pop("connection_string", None):
        settings.config = config = _parse_connection_string(text) | config
    elif not _has_credentials(settings):
        # These are the Azure CLI's variables, which obstore does not know. They may be for another account.
        found = _parse_connection_string(variable("AZURE_STORAGE_CONNECTION_STRING") or "")
        if not found and (key := variable("AZURE_STORAGE_KEY")):
            found = {"account_key": key, "account_name": variable("AZURE_STORAGE_ACCOUNT") or account}
        if not account or found.get("account_name") in (None, account):
            settings.config = config = {name: value for name, value in found.items() if value} | config
    if not account and not variable("AZURE_STORAGE_ACCOUNT_NAME") and (name := variable("AZURE_STORAGE_ACCOUNT")):
        config.setdefault("account_name", name)
    # In the options, a client's id alone chooses one of the machine's managed identities.
    if not _has_credentials(settings) and "client_id" not in config and not variable("AZURE_STORAGE_CLIENT_ID"):
        _use_azure_identity(settings)


def _has_credentials(settings: ObstoreSettings) -> bool:
    def value(name: str) -> Any:
        return settings.config.get(name, variable(f"AZURE_{name.upper()}", f"AZURE_STORAGE_{name.upper()}"))

    return bool(settings.credential_provider) or any(map(value, _SOURCES)) or any(map(is_on, map(value, _SWITCHES)))


def _parse_connection_string(text: str) -> dict[str, Any]:
    fields = {name.strip().lower(): value.strip() for name, _, value in (p.partition("=") for p in text.split(";"))}
    options = {option: fields[name] for name, option in _CONNECTION_FIELDS.items() if name in fields}
    if text and not options:
        raise ValueError("An Azure connection string must be like 'AccountName=...;AccountKey=...'.")
    if "account_name" in options and (suffix := fields.get("endpointsuffix")):
        scheme = fields.get("defaultendpointsprotocol", "https")
        options.setdefault("endpoint", f"{scheme}://{options['account_name']}.blob.{suffix}")
    if "endpoint" in options:
        options["endpoint"] = options["endpoint"].rstrip("/")
        options.setdefault("account_name", options["endpoint"].partition("://")[2].partition(".")[0])
    return options


def _use_azure_identity(settings: ObstoreSettings) -> None:
    try:
        from azure.core.exceptions import AzureError
        from obstore.auth.azure import AzureCredentialProvider
    except ImportError:
        settings.login_advice = "To use `az login`, run `pip install 'rowfeed[azure]'`"
        return
    provider = AzureCredentialProvider()
    try:
        provider()
    except AzureError:
        settings.go_anonymous("Run `az login`, or give 'account_key' or 'sas_token' in storage_options")
    else:
        settings.credential_provider = provider
