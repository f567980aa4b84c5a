"""Reads what the headers of a refusal say, such as how long to wait.

obstore's errors hold a status and a body, but no headers. To see those, the request is made again with urllib.
"""

import re
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Mapping
from contextlib import closing, suppress
from email.utils import parsedate_to_datetime
from http.client import HTTPException
from typing import Any

from rowfeed._runtime.parallel import in_background
from rowfeed._storage.options import is_on


def seconds_to_wait(headers: Mapping[str, str]) -> float:
    """Return the wait that a 429's `Retry-After` or `RateLimit` header asks for, or 0 if neither does."""
    fields = {name.lower(): value.strip() for name, value in headers.items()}
    after = fields.get("retry-after", "")
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", after):
        return float(after)
    with suppress(ValueError):
        # The server's clock may differ from ours.
        now = parsedate_to_datetime(fields["date"]).timestamp() if "date" in fields else time.time()
        return max(0.0, parsedate_to_datetime(after).timestamp() - now)
    # Each limit is like "resolvers";r=0;t=55, with the requests that remain and the seconds until it is reset.
    limits = [dict(re.findall(r";\s*([rt])=([0-9]{1,9})", limit)) for limit in fields.get("ratelimit", "").split(",")]
    return max((float(limit.get("t", 0)) for limit in limits if not int(limit.get("r", 0))), default=0.0)


def refusal_headers(url: str, client_options: Mapping[str, Any], timeout: float) -> dict[str, str]:
    """Ask for one byte of `url`, and return the answer's headers if it is refused. Names are in lower case."""

    def ask() -> dict[str, str]:
        request = urllib.request.Request(url, headers={"Range": "bytes=0-0"})
        for name, value in dict(client_options.get("default_headers", {})).items():
            request.add_unredirected_header(name, value)
        try:
            _opener(client_options).open(request, timeout=timeout).close()
        except urllib.error.HTTPError as refusal:
            with closing(refusal):
                return {name.lower(): value for name, value in refusal.headers.items()}
        return {}

    try:
        return in_background(ask, 2 * timeout)
    except (OSError, HTTPException, ValueError):
        return {}


def _opener(client_options: Mapping[str, Any]) -> urllib.request.OpenerDirector:
    """Build an opener with the proxy and the certificates that obstore's client was given."""
    tls = ssl.create_default_context()
    if certificate := client_options.get("root_certificate"):
        tls.load_verify_locations(cadata=certificate if isinstance(certificate, str) else certificate.decode())
    if is_on(client_options.get("allow_invalid_certificates")):
        tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    proxy = client_options.get("proxy_url")
    proxies = {"http": proxy, "https": proxy} if proxy else None
    return urllib.request.build_opener(urllib.request.ProxyHandler(proxies), urllib.request.HTTPSHandler(context=tls))
