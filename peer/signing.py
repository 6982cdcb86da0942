"""The keys' arithmetic: the authority's signature on a charter, and a peer's own key."""

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from peer.charter import Charter

PEM = serialization.Encoding.PEM
PrivateKey = ec.EllipticCurvePrivateKey
_ECDSA = ec.ECDSA(hashes.SHA256())
_PURPOSE = b"rwpeer charter\n"  # the same key signs certificates


def new_key() -> PrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def private_pem(key: PrivateKey) -> bytes:
    return key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def public_pem(key: PrivateKey) -> bytes:
    return key.public_key().public_bytes(PEM, serialization.PublicFormat.SubjectPublicKeyInfo)


def certifies(certificate_pem: bytes, key: PrivateKey) -> bool:
    return x509.load_pem_x509_certificate(certificate_pem).public_key() == key.public_key()


def sign(charter: Charter, authority_key: PrivateKey) -> bytes:
    text = charter.model_dump_json().encode()
    return authority_key.sign(_PURPOSE + text, _ECDSA).hex().encode() + b"\n" + text


def is_authentic(signed: bytes, authority_pem: bytes) -> bool:
    signature, _, text = signed.partition(b"\n")
    key = x509.load_pem_x509_certificate(authority_pem).public_key()
    assert isinstance(key, ec.EllipticCurvePublicKey)
    try:
        key.verify(bytes.fromhex(signature.decode()), _PURPOSE + text, _ECDSA)
    except InvalidSignature, ValueError:
        return False
    return True
