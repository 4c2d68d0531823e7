"""The ext-proc port's certificate: self-signed at start-up, or read from --cert-path and reloaded when it rotates."""

import datetime
from pathlib import Path
from typing import Any

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from extproc.settings import SettingsError
from extproc.telemetry.checks import Checks

# A private key and its certificate chain, both in PEM.
KeyPair = tuple[bytes, bytes]


class Certificate:
    """The pair in `folder`, as tls.key and tls.crt, or a self-signed one if there is no folder.

    If the files become unusable, the last good pair stays in use. A worker gets that from the router as `last_good`,
    so it can start while the files are bad, and all workers serve the same self-signed pair.
    """

    def __init__(self, folder: Path | None, checks: Checks | None, last_good: KeyPair | None = None) -> None:
        """Raises SettingsError if there is no usable pair."""
        self._folder = folder
        self._checks = checks
        self.last_good = last_good or (_read_pair(folder, None) if folder else self_signed())
        self.current()

    def current(self) -> KeyPair:
        if self._folder:
            problem = None
            try:
                self.last_good = _read_pair(self._folder, self.last_good)
            except SettingsError as error:
                problem = f"{error}. The previous certificate stays in use until this is fixed."
            if self._checks:
                self._checks.report("certificate", problem)
        return self.last_good

    def credentials(self) -> Any:
        """gRPC server credentials that follow the files."""
        served = self.last_good
        if not self._folder:
            return grpc.ssl_server_credentials([served])

        def reload() -> Any:
            """gRPC calls this before each new connection. Returning None keeps the certificate that it has."""
            nonlocal served
            if self.current() == served:
                return None
            served = self.last_good
            return grpc.ssl_server_certificate_configuration([served])

        return grpc.dynamic_ssl_server_credentials(grpc.ssl_server_certificate_configuration([served]), reload)


def self_signed() -> KeyPair:
    """A new key and certificate. That is enough for gateways, which encrypt this connection but do not verify it."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "kvpick")])
    now = datetime.datetime.now(datetime.UTC)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))
        .not_valid_after(now + datetime.timedelta(days=3650))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName("localhost")]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    key_pem = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return key_pem, certificate.public_bytes(pem)


def _read_pair(folder: Path, known_good: KeyPair | None) -> KeyPair:
    """Read both files and check that they match, because a rotation may have replaced only one of them so far."""
    try:
        key_pem = (folder / "tls.key").read_bytes()
        chain_pem = (folder / "tls.crt").read_bytes()
        if (key_pem, chain_pem) == known_good:
            return key_pem, chain_pem
        # Validating an RSA key is slow, and while the files do not match this runs for every new connection.
        key = serialization.load_pem_private_key(key_pem, None, unsafe_skip_rsa_key_validation=True)
        certificate = x509.load_pem_x509_certificate(chain_pem)
        if key.public_key() != certificate.public_key():
            raise ValueError("the key does not match the certificate")
    except (OSError, ValueError, TypeError) as error:
        raise SettingsError(f"--cert-path {folder} must hold a matching tls.crt and tls.key: {error}") from error
    return key_pem, chain_pem
