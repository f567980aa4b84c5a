"""A folder over HTTP on loopback, whose answers can be held back."""

import threading
from pathlib import Path

from s3_support import Handler, Server


class _Ranges(Handler):
    def do_GET(self):
        if self.server.stalls:
            self.server.is_stalling.set()
            self.server.closing.wait()
        request = self.parsed()
        data = (self.server.folder / request.path.lstrip("/")).read_bytes()
        start, stop = request.range or (0, len(data))
        headers = {"etag": '"1"', "content-range": f"bytes {start}-{min(stop, len(data)) - 1}/{len(data)}"}
        self.reply(206 if request.range else 200, headers, data[start:stop])

    do_HEAD = do_GET


class FolderServer(Server):
    def __init__(self, folder):
        super().__init__(_Ranges)
        self.folder, self.url, self.stalls, self.is_stalling = Path(folder), self.endpoint, False, threading.Event()

    def stall(self):
        """Answer no further request."""
        self.stalls = True
