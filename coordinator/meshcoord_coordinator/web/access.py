"""Who may look. The link that signs in is logged, so it holds not the token but a key made from it,
which opens nothing but this read-only port."""

from __future__ import annotations

import hashlib
import hmac

from aiohttp import web

from meshcoord_common.rpc.transport import bearer
from meshcoord_coordinator.rpc.auth import has_token

_COOKIE_SECONDS = 30 * 24 * 3600


def sign_in_link(url: str, token: str | None) -> str:
    return f"{url}/?key={_key(token)}" if token else f"{url}/"


def may_look(request: web.Request, token: str) -> bool:
    cookie = request.cookies.get(_cookie_name(token), "")
    return holds_token(request, token) or _is_key(cookie, token)


def holds_token(request: web.Request, token: str) -> bool:
    return has_token(request.headers.get("Authorization", ""), token)


def sign_in(request: web.Request, token: str) -> web.Response | None:
    """Answer our own link, or the form: keep the key in a cookie, and out of the address bar."""
    if request.path == "/" and _is_key(request.query.get("key", ""), token):
        response = web.Response(status=303, headers={"Location": "./"})
    elif request.path == "/_page/sign-in" and holds_token(request, token):
        response = web.json_response({})
    else:
        return None
    response.set_cookie(
        _cookie_name(token),
        _key(token),
        max_age=_COOKIE_SECONDS,
        httponly=True,
        samesite="Lax",
        secure=request.secure,
    )
    return response


def _key(token: str, purpose: bytes = b"the page") -> str:
    # It is the same on every coordinator that has the token, and after a restart.
    return hmac.new(token.encode(), purpose, hashlib.sha256).hexdigest()[:32]


def _is_key(text: str, token: str) -> bool:
    return has_token(bearer(text), _key(token))


def _cookie_name(token: str) -> str:
    """Cookies know no ports, and one machine may have coordinators with different tokens."""
    return f"meshcoord-{_key(token, b'the cookie')[:6]}"
