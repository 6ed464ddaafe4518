"""One end's TLS files, checked before use, and words for a handshake that failed."""

from __future__ import annotations

import contextlib
import os
import socket
import ssl
from dataclasses import dataclass, field
from pathlib import Path

from meshcoord_protocol.address import Address
from meshcoord_protocol.errors import UsageError

File = str | os.PathLike[str] | None

_PROBE_SECONDS = 2.0
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"


@dataclass(frozen=True)
class Tls:
    """The files for TLS. With none, it stands for a plain connection."""

    cert: File = None
    key: File = None
    # Whom to trust. A server that has one demands a certificate from every client.
    ca: File = None
    # How the three flags begin, for messages.
    flag: str = field(default="--tls", compare=False)

    def __post_init__(self) -> None:
        if bool(self.cert) != bool(self.key):
            raise UsageError(f"{self.flag}-cert and {self.flag}-key must be given together.")
        if self:
            self.context(ssl.PROTOCOL_TLS_CLIENT)

    def __bool__(self) -> bool:
        return bool(self.cert or self.ca)

    def check_can_serve(self) -> None:
        if self.ca and not self.cert:
            raise UsageError("a coordinator with --tls-ca needs --tls-cert and --tls-key too.")

    def pem(self, part: str) -> bytes | None:
        file = getattr(self, part)
        try:
            return Path(file).read_bytes() if file else None
        except OSError as error:
            raise UsageError(f"can't read {self.flag}-{part} {file}: {error.strerror}.") from None

    def context(self, protocol: int) -> ssl.SSLContext:
        context = ssl.SSLContext(protocol)
        cert, _, ca = map(self.pem, ("cert", "key", "ca"))
        try:
            if ca is not None:
                context.load_verify_locations(self.ca)
                context.verify_mode = ssl.CERT_REQUIRED
            elif protocol == ssl.PROTOCOL_TLS_CLIENT:
                context.load_default_certs()
        except ssl.SSLError:
            raise UsageError(f"{self.flag}-ca {self.ca} holds no PEM certificate.") from None
        try:
            if self.cert and cert is not None:
                context.load_cert_chain(self.cert, self.key, password="")
        except ssl.SSLError as error:
            mismatch = error.reason == "KEY_VALUES_MISMATCH"
            why = "don't belong together" if mismatch else "must be PEM, with no passphrase"
            raise UsageError(
                f"{self.flag}-cert {self.cert} and {self.flag}-key {self.key} {why}."
            ) from None
        return context

    def mismatch_with(self, server: Address) -> str | None:
        """Why we can't talk to it, if TLS is why. gRPC says only that the socket closed."""
        context = self.context(ssl.PROTOCOL_TLS_CLIENT)
        context.set_alpn_protocols(["h2"])
        if not self:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        unknown = f"Give {self.flag}-cert and {self.flag}-key, from an authority that it trusts."
        try:
            with (
                socket.create_connection((server.host, server.port), _PROBE_SECONDS) as plain,
                context.wrap_socket(plain, server_hostname=server.host) as secure,
            ):
                if self and _answers(secure):
                    return None
        except ssl.SSLCertVerificationError as error:
            why = error.verify_message.rstrip(".")
            return f"its certificate can't be trusted: {why}. Check {self.flag}-ca, and its name."
        except ssl.SSLError as error:
            if self and error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
                return f"it doesn't use TLS. Leave out the {self.flag}-* flags."
            if "ALERT" not in (error.reason or ""):
                return None
        except OSError:
            return None
        return (
            f"it wants a client certificate. {unknown}"
            if self
            else f"it uses TLS. Give {self.flag}-ca."
        )


def _answers(server: ssl.SSLSocket) -> bool:
    """Whether the server talks to us. In TLS 1.3, a refusal comes only after the handshake."""
    with contextlib.suppress(ssl.SSLError, ConnectionError):
        server.sendall(_HTTP2_GREETING)
        return bool(server.recv(1))
    return False


PLAIN = Tls()
