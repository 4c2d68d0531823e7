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


def credentials(folder: Path | None, checks: Checks, default: KeyPair | None = None) -> Any:
    """gRPC server credentials from the tls.key and tls.crt in `folder`, or else from `default` or a new pair."""
    if folder is None:
        return grpc.ssl_server_credentials([default or self_signed()])
    current = _read_pair(folder)
    checks.report("certificate", None)

    def reload() -> Any:
        """gRPC calls this before each new connection. Returning None keeps the current certificate."""
        nonlocal current
        try:
            pair = _read_pair(folder)
        except SettingsError as error:
            checks.report("certificate", f"{error}. The previous certificate stays in use until this is fixed.")
            return None
        checks.report("certificate", None)
        if pair == current:
            return None
        current = pair
        return grpc.ssl_server_certificate_configuration([pair])

    return grpc.dynamic_ssl_server_credentials(grpc.ssl_server_certificate_configuration([current]), reload)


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


def _read_pair(folder: Path) -> KeyPair:
    """Read both files and check that they match, because a rotation may have replaced only one of them so far."""
    try:
        key_pem = (folder / "tls.key").read_bytes()
        chain_pem = (folder / "tls.crt").read_bytes()
        # Validating an RSA key is slow, and this runs for every new connection.
        key = serialization.load_pem_private_key(key_pem, None, unsafe_skip_rsa_key_validation=True)
        certificate = x509.load_pem_x509_certificate(chain_pem)
        if key.public_key() != certificate.public_key():
            raise ValueError("the key does not match the certificate")
    except (OSError, ValueError, TypeError) as error:
        raise SettingsError(f"--cert-path {folder} must hold a matching tls.crt and tls.key: {error}") from error
    return key_pem, chain_pem
