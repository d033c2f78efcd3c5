"""Serves the pages."""

import logging
import secrets
import socket
from urllib.parse import urlencode

from waitress.server import create_server

from rayreduce.errors import RayReduceError
from rayreduce.web.app import make_app
from rayreduce.web.guard import is_loopback
from rayreduce.web.link import Link

_SHORTEST_TOKEN = 16
_MAX_REQUEST = 64 * 1024  # our forms have only one field
_THREADS = 16  # a kill or an fsck occupies one until it ends


class Server:
    """Listens from construction. Except on loopback it needs a token, and can generate one."""

    def __init__(self, link: Link, host: str, port: int, token: str | None = None) -> None:
        if token is not None and len(token) < _SHORTEST_TOKEN:
            raise RayReduceError(
                f"RAYREDUCE_UI_TOKEN must have at least {_SHORTEST_TOKEN} characters. Leave it "
                "unset to have one made up."
            )
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = socket.create_server((host, port), family=family)
        except OSError as error:
            raise RayReduceError(
                f"Cannot listen on port {port} of {host} ({error.strerror}). Choose another with "
                "--port or --host."
            ) from None
        address, port = listener.getsockname()[:2]
        if not is_loopback(address):
            token = token or secrets.token_urlsafe()
        name = socket.gethostname() if address in ("0.0.0.0", "::") else address
        query = f"?{urlencode({'token': token})}" if token else ""
        self.url = f"http://{f'[{name}]' if ':' in name else name}:{port}/{query}"
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # it warns of any queue
        self._server = create_server(
            make_app(link, token),
            sockets=[listener],
            max_request_body_size=_MAX_REQUEST,
            threads=_THREADS,
        )

    def run(self) -> None:
        """Serve until Ctrl-C."""
        self._server.run()

    def close(self) -> None:
        self._server.close()
