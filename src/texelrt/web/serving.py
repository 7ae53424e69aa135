"""Serves a folder to this machine alone."""

from __future__ import annotations

from functools import partial
from http import HTTPStatus
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from texelrt.errors import OptionError

HOST = "127.0.0.1"


class _Handler(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    # Windows' registry may call a script plain text, which browsers refuse as a module.
    extensions_map = {".js": "text/javascript", ".mjs": "text/javascript", ".css": "text/css"}

    def send_head(self) -> Any:
        # Another site can point its own name at this address.
        if self.headers.get("Host", "").rsplit(":", 1)[0] not in (HOST, "localhost"):
            return self.send_error(HTTPStatus.FORBIDDEN, "This server is for localhost")
        return super().send_head()

    def log_message(self, format: str, *args: Any) -> None:
        pass


class Server(ThreadingHTTPServer):
    def __init__(self, folder: Path, port: int = 0) -> None:
        try:
            super().__init__((HOST, port), partial(_Handler, directory=folder))
        except (OSError, OverflowError) as error:
            raise OptionError(f"cannot serve on port {port}: {error}") from None
        self.url = f"http://{HOST}:{self.server_port}/"

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A browser may drop a download at any time."""
