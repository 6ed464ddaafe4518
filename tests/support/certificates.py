"""Throwaway authorities and certificates."""

import trustme


class Authority:
    def __init__(self, folder, name):
        self._authority, self._folder, self._name = trustme.CA(), folder, name
        self.file = folder / f"{name}.pem"
        self._authority.cert_pem.write_to_path(self.file)

    def issue(self, *names):
        """The paths of a certificate and of its key."""
        issued = self._authority.issue_cert(*names)
        cert, key = (self._folder / f"{self._name}-{names[0]}.{end}" for end in ("crt", "key"))
        issued.cert_chain_pems[0].write_to_path(cert)
        issued.private_key_pem.write_to_path(key)
        return cert, key

    def flags(self, *names, stem="--tls"):
        cert, key = self.issue(*names)
        return f"{stem}-cert", cert, f"{stem}-key", key, f"{stem}-ca", self.file
