"""TLS 1.3 for both servers and those who dial them, with a certificate that can be pinned."""

import ipaddress
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from hushfed.errors import InputError, first_line
from hushfed.runs.folder import write_atomically

PEM = serialization.Encoding.PEM


def self_signed(folder: Path, subject: str) -> tuple[Path, Path]:
    """The files of a certificate and its key, made once. The caller holds the folder's lock."""
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    if certificate.exists():
        return certificate, key
    secret, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string(f"CN={subject}")
    local = [x509.DNSName("localhost"), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]
    signed = (
        x509.CertificateBuilder(name, name, secret.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=2))  # The other side's clock may be behind.
        .not_valid_after(now + timedelta(days=3650))
        .add_extension(x509.SubjectAlternativeName(local), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(secret, hashes.SHA256())
    )
    stored = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    write_atomically(key, secret.private_bytes(PEM, *stored), secret=True)
    write_atomically(certificate, signed.public_bytes(PEM), secret=True)
    return certificate, key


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


def client_context(pinned: str | None, authority: str | None) -> ssl.SSLContext:
    """Trusts one certificate under any name, or else an authority's for the name dialled."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version, context.check_hostname = ssl.TLSVersion.TLSv1_3, pinned is None
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if pinned or authority:
        context.load_verify_locations(cadata=pinned or authority)
    else:
        context.load_default_certs()
    return context
