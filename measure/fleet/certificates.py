"""Makes and loads a cluster's certificates. Whoever holds them can run code on all its machines."""

import datetime
import os
import ssl
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from distributed.security import Security

from tensor_ir.errors import InputError

_AUTHORITY, _MEMBER = "authority.pem", "member.pem"
_VALID_DAYS = 3650


def make_certificates(folder: Path) -> bool:
    """Writes an authority's certificate and one that all members share, and tells whether it did.

    A folder that has either is left alone. The authority's key is not kept, so it can sign nothing
    else.
    """
    if (folder / _AUTHORITY).exists() or (folder / _MEMBER).exists():
        return False
    authority_key, member_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    secret = member_key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        with os.fdopen(
            os.open(folder / _MEMBER, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb"
        ) as file:
            file.write(secret + _signed(member_key, authority_key))
        (folder / _AUTHORITY).write_bytes(_signed(authority_key, authority_key))
    except OSError as error:
        raise InputError(f"cannot write certificates to {folder}: {error.strerror}") from None
    return True


def _signed(key: ec.EllipticCurvePrivateKey, signer: ec.EllipticCurvePrivateKey) -> bytes:
    """Gives a certificate for `key` as PEM. One that signs itself is the authority's."""

    def name(role: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"Tilewright {role}")])

    now, is_authority = datetime.datetime.now(datetime.UTC), key is signer
    usage = x509.KeyUsage(True, False, False, False, False, is_authority, False, False, False)
    builder = (
        x509.CertificateBuilder()
        .subject_name(name("authority" if is_authority else "member"))
        .issuer_name(name("authority"))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))
        .not_valid_after(now + datetime.timedelta(days=_VALID_DAYS))
        .add_extension(x509.BasicConstraints(is_authority, None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), False
        )
    )
    return builder.sign(signer, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)


def mutual_tls(folder: Path) -> Security:
    """Gives settings under which both ends of a connection need this folder's certificate."""
    authority, member = str(folder / _AUTHORITY), str(folder / _MEMBER)
    try:
        ssl.create_default_context(cafile=authority).load_cert_chain(member)
    except OSError as error:
        raise InputError(
            f"{folder} must hold the {_AUTHORITY} and {_MEMBER} that `tilewright cluster "
            f"--certificates` makes: {error.strerror or error}"
        ) from None
    roles = {f"tls_{role}_cert": member for role in ("client", "scheduler", "worker")}
    return Security(require_encryption=True, tls_ca_file=authority, **roles)
