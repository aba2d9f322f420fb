"""API keys, and the tenants that they stand for."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from baton.core.errors import Code, RequestError
from baton.flags.declare import flag
from baton.flags.values import FILE, ValueType, list_of
from baton.rpc.headers import MAX_HEADER_CHARACTERS

DEFAULT_TENANT = "default"  # the tenant of the keys that are given as flags
# This is one less than a header holds, so that a longer key, cut to fit, never equals a valid one.
MAX_KEY_CHARACTERS = MAX_HEADER_CHARACTERS - len("Bearer ") - 1


def _api_key(word: str) -> str:
    if not fits_in_header(word.strip()):
        raise ValueError(f"a key has 1 to {MAX_KEY_CHARACTERS} printable ASCII characters, and no spaces")
    return word.strip()


API_KEY = ValueType("KEY", _api_key)


@dataclass(frozen=True)
class KeysConfig:
    HEADING = "Access"

    api_key: Sequence[str] = flag(
        (),
        "callers must send one of these; VLLM_API_KEY gives one too",
        list_of(API_KEY),
        shown_default="anyone may call",
        secret=True,
    )
    admin_key: Sequence[str] = flag(
        (), "keys that may also change adapters and list workers", list_of(API_KEY), secret=True
    )
    keys_file: Path | None = flag(
        None, "tenants, their hashed keys and their limits, in YAML; it is read again when it changes", FILE
    )


@dataclass(frozen=True)
class Rate:
    amount: int
    unit: str
    seconds: int


@dataclass(frozen=True)
class Limits:
    requests: tuple[Rate, ...] = ()
    tokens: tuple[Rate, ...] = ()
    concurrency: int = 0  # 0 for no limit


@dataclass(frozen=True)
class Tenant:
    name: str = ""  # empty on a server that asks for no keys
    weight: float = 1
    limits: Limits = Limits()
    has_other_tenants: bool = False


@dataclass(frozen=True)
class Key:
    name: str  # what logs call the key
    tenant: Tenant
    admin: bool = False

    def check_admin(self) -> None:
        if not self.admin:
            message = "this call needs an administrator's key: an --admin-key, or one with `admin: true`"
            raise RequestError(Code.PERMISSION_DENIED, message, reason="ADMIN_ONLY")


def fits_in_header(secret: str) -> bool:
    """Returns whether a key can travel in a header without being cut or escaped."""
    return len(secret) <= MAX_KEY_CHARACTERS and bool(re.fullmatch(r"[!-~]+", secret))


def hash_key(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def default_key_name(digest: str) -> str:
    return f"sha256:{digest[:8]}"
