"""`baton key`: makes an API key."""

import json
import secrets

from baton.cli.tool_settings import KeySettings
from baton.rpc.keys import hash_key


def key(settings: KeySettings) -> int:
    secret = f"baton-{secrets.token_urlsafe(32)}"
    name = f"name: {json.dumps(settings.name, ensure_ascii=False)}, " if settings.name else ""
    print(f"The key, for its user:\n{secret}\n\nFor the tenant's `keys` in the --keys-file:")
    print(f"- {{{name}sha256: {hash_key(secret)}}}")
    return 0
