"""Who may see the pages, and who may press their buttons."""

import hmac
import ipaddress
import secrets
from urllib.parse import quote, urlencode, urlsplit

from flask import abort, redirect, request
from werkzeug import Response

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:; "
    "script-src 'self'; connect-src 'self'; form-action 'self'; frame-ancestors 'none'; "
    "base-uri 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Guard:
    """Checks each request's token or, with no token, that its Host header is a loopback name.

    The latter stops DNS rebinding, in which another site points its name at 127.0.0.1. The port
    is not checked, since a tunnel may change it.
    """

    def __init__(self, token: str | None) -> None:
        self._token = token
        # Made from the token, so an open page stays signed in to a server that restarts with it.
        self._ticket = _derived(token, "ticket")
        self._cookie = f"rayreduce-{_derived(token, 'name')[:8]}"  # a host's ports share cookies
        self.form_key = secrets.token_urlsafe()
        """The CSRF key in each form. Another site cannot read our pages, so it cannot send it."""

    def admit(self) -> Response | None:
        if self._token is None:
            if not is_loopback(_host_name()):
                abort(403, "These pages answer only to localhost. Open them by that name.")
        elif request.method == "GET" and _same(request.args.get("token"), self._token):
            response = redirect(_address_without_token())
            response.set_cookie(self._cookie, self._ticket, httponly=True, samesite="Lax")
            return response
        elif not (
            _same(request.cookies.get(self._cookie), self._ticket)
            or _same(request.headers.get("Authorization"), f"Bearer {self._token}")
        ):
            abort(401, "These pages need a token. Open the address that `rayreduce ui` printed.")
        if request.method not in ("GET", "HEAD"):
            from_here = request.headers.get("Sec-Fetch-Site", "same-origin") == "same-origin"
            if not (from_here and _same(request.form.get("key"), self.form_key)):
                abort(403, "That request did not come from these pages. Reload, and try again.")
        return None

    def harden(self, response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response


def _derived(token: str | None, purpose: str) -> str:
    return hmac.new(ascii(token).encode(), purpose.encode(), "sha256").hexdigest()


def _address_without_token() -> str:
    """The path begins with exactly one slash, since two would redirect to another site."""
    query = urlencode([pair for pair in request.args.items(multi=True) if pair[0] != "token"])
    return "/" + quote(request.path.lstrip("/")) + (f"?{query}" if query else "")


def _host_name() -> str:
    try:
        return urlsplit(f"//{request.host}").hostname or "" if "Host" in request.headers else ""
    except ValueError:
        return ""


def _same(given: str | None, expected: str) -> bool:
    return given is not None and hmac.compare_digest(ascii(given), ascii(expected))
