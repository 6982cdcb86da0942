"""A network's own certificate authority."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from peer.errors import UserError
from peer.folder import Keys
from peer.signing import PEM, PrivateKey, new_key, private_pem, public_pem

AUTHORITY_KEY_FILE = "ca-key.pem"
# Edge hosts boot with wrong clocks, so no date may make a certificate invalid.
_VALID_FROM = datetime(1969, 1, 1, tzinfo=UTC)
_VALID_UNTIL = datetime(9999, 12, 31, 23, 59, 59, tzinfo=UTC)


@dataclass(frozen=True)
class Authority:
    key: PrivateKey
    certificate: x509.Certificate

    @classmethod
    def create(cls, network: str) -> Authority:
        key, name = new_key(), _name(f"rwpeer network {network}")
        certificate = (
            _builder(name, public_pem(key), issuer=name)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .sign(key, hashes.SHA256())
        )
        return cls(key, certificate)

    @classmethod
    def load(cls, folder: Path) -> Authority:
        pem = (file := folder / AUTHORITY_KEY_FILE).read_bytes()
        try:
            key = serialization.load_pem_private_key(pem, None)
            assert isinstance(key, PrivateKey)
            return cls(key, x509.load_pem_x509_certificate(pem))
        except ValueError:
            raise UserError(f"The key in {file} is damaged.") from None

    @property
    def pem(self) -> bytes:
        return private_pem(self.key) + self.certificate.public_bytes(PEM)

    def issue(self, *certified_names: str) -> Keys:
        key = new_key()
        own = private_pem(key) + self.certify(public_pem(key), certified_names)
        return Keys(self.certificate.public_bytes(PEM), own)

    def certify(self, public_key_pem: bytes, certified_names: Sequence[str]) -> bytes:
        names = x509.SubjectAlternativeName(map(x509.DNSName, certified_names))
        uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        subject = _name(certified_names[0][:64])  # X.509's limit; nothing goes by it
        return (
            _builder(subject, public_key_pem, issuer=self.certificate.subject)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(names, critical=False)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
            .sign(self.key, hashes.SHA256())
            .public_bytes(PEM)
        )


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _builder(subject: x509.Name, key_pem: bytes, issuer: x509.Name) -> x509.CertificateBuilder:
    key = serialization.load_pem_public_key(key_pem)
    assert isinstance(key, ec.EllipticCurvePublicKey)
    return (
        x509.CertificateBuilder(issuer, subject, key, x509.random_serial_number())
        .not_valid_before(_VALID_FROM)
        .not_valid_after(_VALID_UNTIL)
    )
