"""The server's side of TLS 1.3, with the certificate that it makes or the operator's own."""

import ipaddress
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from hushfed.deployment.coordinator.registry import Registry
from hushfed.errors import InputError, first_line
from hushfed.runs.folder import write_atomically

PEM = serialization.Encoding.PEM


def made_certificate(registry: Registry) -> tuple[Path, Path]:
    """The files of the certificate and its key, made by whichever command comes first."""
    certificate, key = registry.home / "certificate.pem", registry.home / "key.pem"
    with registry.together():
        if not certificate.exists():
            secret = ec.generate_private_key(ec.SECP256R1())
            stored = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            write_atomically(key, secret.private_bytes(PEM, *stored), secret=True)
            write_atomically(certificate, _self_signed(secret).public_bytes(PEM), secret=True)
    return certificate, key


def read_certificates(path: Path) -> list[str]:
    """Without any key that the same file holds."""
    try:
        found = x509.load_pem_x509_certificates(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read a certificate in {path} ({first_line(error)}). Give a PEM file."
        ) from None
    return [certificate.public_bytes(PEM).decode() for certificate in found]


def server_context(certificate: Path, key: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version, context.num_tickets = ssl.TLSVersion.TLSv1_3, 0
    try:
        context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise InputError(
            f"Cannot use the certificate {certificate} with the key {key} ({first_line(error)}). "
            "Give two PEM files that belong together, without a password."
        ) from None
    return context


def _self_signed(key: ec.EllipticCurvePrivateKey) -> x509.Certificate:
    name, now = x509.Name.from_rfc4514_string("CN=hushfed coordinator"), datetime.now(UTC)
    local = [x509.DNSName("localhost"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
    return (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=2))  # A client's clock may be behind.
        .not_valid_after(now + timedelta(days=3650))
        .add_extension(x509.SubjectAlternativeName(local), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
