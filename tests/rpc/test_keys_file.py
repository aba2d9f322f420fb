import re
import subprocess
import sys
from pathlib import Path

import pytest

from baton.rpc.headers import Headers
from baton.rpc.key_store import KeyStore
from baton.rpc.keys import MAX_KEY_CHARACTERS, Key, KeysConfig, Limits, Rate, Tenant, fits_in_header, hash_key
from baton.rpc.keys_file import KeysFileError, read_keys

HASH = hash_key("hunter2")
FILE = f"""\
# With an é
tenants:
  équipe 1:
    weight: 0.5
    limits: &usual {{requests: 600 per Minute, tokens: [1/second, 2/day], concurrency: 3}}
    keys:
      - {{name: 007, sha256: {HASH.upper()}, admin: yes}}
  default: {{limits: *usual, keys: []}}
"""
LIMITS = Limits((Rate(600, "minute", 60),), (Rate(1, "second", 1), Rate(2, "day", 86400)), 3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_as_people_save_it(encoding, newline):
    _, keys = read_keys(FILE.replace("\n", newline).encode(encoding))
    assert keys == {HASH: Key("007", Tenant("équipe 1", 0.5, LIMITS), admin=True)}


def test_the_manuals_example():
    example = re.search(r"```yaml\n(.*?)```", (Path(__file__).parents[2] / "docs/security.md").read_text(), re.DOTALL)
    assert [key.admin for key in read_keys(example[1].encode())[1].values()] == [False, True]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (HASH.upper(), "hunter2", "line 7: a key needs a sha256"),
        (HASH.upper(), hash_key(""), "line 7: .*empty key"),
        ("keys: []", "keys: [hunter2]", "line 8: a key must be a mapping"),
        ("keys: []", "keys: hunter2", "line 8: a tenant needs a list"),
        ("keys: []", f"keys: [{{sha256: {HASH}}}]", "line 8: this key is listed twice"),
        ("default", "équipe 1", "line 8: this name comes twice"),
        ("default", "a/hunter2", "line 8: a name has"),
        ("weight", "hunter2", "line 4: a tenant has no such field"),
        ("weight", "[hunter2]", "line 4: a tenant has no such field"),
        ("0.5", "nan", "line 4: weight must be"),
        ("0.5", "0,5", "line 4: weight must be"),
        ("2/day", "2,000/day", "line 5: a rate is"),
        ("2/day", "2/second", "line 5: there are two rates per second"),
        ("concurrency: 3", "concurrency: 0", "line 5: concurrency must be"),
        ("yes", "hunter2", "line 7: admin must be"),
        ("*usual", "*hunter2", "not YAML: found undefined alias, at line 8"),
        ("    weight: 0.5", "\thunter2", "not YAML.*line 4"),
        (FILE, "# nothing", "no tenants"),
        (FILE, "hunter2", "line 1: the file must be a mapping"),
        (FILE, "tenants: hunter2", "line 1: it has no tenants"),
        (FILE, "tenants:\n  keys:\n    key: [hunter2]", "line 3: a tenant has no such field"),
        ("*usual", "hunter2", "line 8: limits must be a mapping"),
        ("007", "[hunter2]", "line 7: a name has"),
        ("2/day", "[hunter2]", "line 5: a rate is"),
    ],
)
def test_a_fault_is_placed_and_never_quoted(old, new, message):
    with pytest.raises(KeysFileError, match=message) as fault:
        read_keys(FILE.replace(old, new).encode())
    assert "hunter2" not in str(fault.value)


def test_what_a_base_install_imports_needs_no_pydantic():
    modules = "baton.client, baton.cli.key, baton.cli.main, baton.rpc.keys_file"
    subprocess.run([sys.executable, "-c", f"import sys; sys.modules['pydantic'] = None; import {modules}"], check=True)


def test_the_keys_of_flags_are_the_default_tenants(tmp_path):
    (file := tmp_path / "keys.yaml").write_text(FILE)
    key_store = KeyStore(KeysConfig(api_key=["a", "b"], admin_key=["b"], keys_file=file))
    assert [(key.tenant.limits, key.admin) for key in map(key_store.identify, "ab")] == [
        (LIMITS, False),
        (LIMITS, True),
    ]


def test_every_key_that_is_allowed_arrives_intact_and_a_longer_one_is_not_cut_to_it():
    def received(key):
        return Headers.read(Headers.read([("authorization", f"Bearer {key}")]).pairs()).key

    key = "".join(map(chr, range(33, 127))).ljust(MAX_KEY_CHARACTERS, "a")
    assert fits_in_header(key) and received(key) == key != received(key + "aa")
