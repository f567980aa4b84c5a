"""Completes a bucket's settings from the environment, as each cloud's own tools would.

A cloud's own library finds the credentials where it is installed, and obstore's provider for that library renews
them. Without it, obstore's built-in sources remain: keys in variables, and the machine's metadata service.
"""

from dataclasses import replace

from rowfeed._storage.credentials import aws, azure, google
from rowfeed._storage.options import ObstoreSettings

_CLOUDS = {"s3": aws.complete, "gs": google.complete, "az": azure.complete}


def completed(kind: str, bucket: str, settings: ObstoreSettings) -> ObstoreSettings:
    """Return a copy of the settings with the endpoint and credentials filled in. This may wait for a server."""
    settings = replace(settings, config=dict(settings.config), client=dict(settings.client))
    _CLOUDS[kind](bucket, settings)
    endpoint = settings.config.get("endpoint") or settings.config.get("base_url") or ""
    if endpoint.startswith("http://"):
        settings.client.setdefault("allow_http", True)
    return settings
