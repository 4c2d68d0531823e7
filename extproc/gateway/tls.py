"""The ext-proc port's certificate: one made at start-up, or a supplied pair that is read again when it rotates."""

import datetime
from pathlib import Path
from typing import Any

import grpc
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from extproc.settings import SettingsError
from extproc.telemetry.checks import Checks


def credentials(folder: Path | None, checks: Checks) -> Any:
    if folder is None:
        return grpc.ssl_server_credentials([self_signed()])
    current = _read(folder)
    checks.report("certificate", None)

    def rotated() -> Any:
        """gRPC asks before each new connection. None keeps the pair in use."""
        nonlocal current
        try:
            pair = _read(folder)
        except SettingsError as error:
            checks.report("certificate", f"{error}. The previous certificate stays in use until this is mended.")
            return None
        checks.report("certificate", None)
        previous, current = current, pair
        return None if pair == previous else grpc.ssl_server_certificate_configuration([pair])

    return grpc.dynamic_ssl_server_credentials(grpc.ssl_server_certificate_configuration([current]), rotated)


def self_signed() -> tuple[bytes, bytes]:
    """A key and its certificate. Gateways encrypt this hop but do not verify it."""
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
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return private, certificate.public_bytes(pem)


def _read(folder: Path) -> tuple[bytes, bytes]:
    try:
        key, chain = (folder / "tls.key").read_bytes(), (folder / "tls.crt").read_bytes()
        public = serialization.load_pem_private_key(key, None, unsafe_skip_rsa_key_validation=True).public_key()
        if public != x509.load_pem_x509_certificate(chain).public_key():
            raise ValueError("the key is not the certificate's")
    except (OSError, ValueError, TypeError) as error:
        raise SettingsError(f"--cert-path {folder} must hold a matching tls.crt and tls.key: {error}") from error
    return key, chain
