"""Serves the dashboard's page, read-only."""

import socket
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

from peer.addresses import host_and_port, is_loopback

_PAGE = Path(__file__).with_name("page")
_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}


def serve_page(address: str, state_json: Callable[[], bytes]) -> ThreadingHTTPServer:
    host, port = host_and_port(address)

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path, asked = urlsplit(self.path).path, urlsplit(f"//{self.headers['Host']}").hostname
            # Or any site could read the page, by pointing a name of its own at the loopback.
            if is_loopback(host) and not is_loopback(asked or ""):
                self.send_error(HTTPStatus.FORBIDDEN, "Ask for localhost, or give --listen")
            elif path == "/state.json":
                self._answer(state_json(), "application/json")
            elif path in _FILES:
                self._answer((_PAGE / _FILES[path][0]).read_bytes(), _FILES[path][1])
            else:
                self.send_error(HTTPStatus.NOT_FOUND)

        def _answer(self, content: bytes, kind: str) -> None:
            self.send_response(HTTPStatus.OK)
            for name, value in (_HEADERS | {"Content-Type": f"{kind}; charset=utf-8"}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, format: str, *args: object) -> None:
            pass  # twice a second

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    server = Server((host, port), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server
