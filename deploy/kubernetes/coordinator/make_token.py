"""Put a random token into a Secret, unless it has one. kustomize itself makes nothing random."""

import json
import os
import secrets
import ssl
import sys
from http import HTTPStatus
from http.client import HTTPSConnection
from pathlib import Path
from typing import Any

ACCOUNT = Path("/account")


def call(method: str, name: str, body: object = None) -> tuple[int, Any]:
    api = HTTPSConnection(
        os.environ["KUBERNETES_SERVICE_HOST"],
        int(os.environ["KUBERNETES_SERVICE_PORT"]),
        timeout=30,
        context=ssl.create_default_context(cafile=ACCOUNT / "ca.crt"),
    )
    namespace, bearer = ((ACCOUNT / file).read_text() for file in ("namespace", "token"))
    headers = {"Authorization": f"Bearer {bearer}", "Content-Type": "application/json"}
    path = f"/api/v1/namespaces/{namespace}/secrets/{name}"
    api.request(method, path, json.dumps(body) if body else None, headers)
    reply = api.getresponse()
    return reply.status, json.load(reply)


def main(name: str) -> None:
    status, reply = call("GET", name)
    if status == HTTPStatus.OK and not reply.get("data", {}).get("token"):
        # It carries the version that we read, so of two coordinators only the first gets to write.
        status, reply = call("PUT", name, reply | {"stringData": {"token": secrets.token_hex(32)}})
    if status == HTTPStatus.CONFLICT:
        main(name)
    elif status != HTTPStatus.OK:
        sys.exit(f"can't put a token into the Secret {name}: {reply['message']}")


main(sys.argv[1])
