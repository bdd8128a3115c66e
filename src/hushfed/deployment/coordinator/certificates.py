"""The certificate that the coordinator makes, or the operator's own."""

from pathlib import Path

from cryptography import x509

from hushfed.deployment.coordinator.registry import Registry
from hushfed.deployment.tls import PEM, self_signed
from hushfed.errors import InputError, first_line


def made_certificate(registry: Registry) -> tuple[Path, Path]:
    """The files of the certificate and its key, made by whichever command comes first."""
    with registry.together():
        return self_signed(registry.home, "hushfed coordinator")


def read_certificates(path: Path) -> list[str]:
    """Without any key that the same file holds."""
    try:
        found = x509.load_pem_x509_certificates(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read a certificate in {path} ({first_line(error)}). Give a PEM file."
        ) from None
    return [certificate.public_bytes(PEM).decode() for certificate in found]
