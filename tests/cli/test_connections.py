import datetime
import shlex

import pytest
from cryptography.hazmat.primitives import serialization

from baton.cli.errors import UsageError
from baton.cli.router_errors import explaining_router
from baton.cli.settings import read_settings
from baton.core.errors import Code, RequestError, StartupError
from baton.launch.connections import router_certificates
from baton.launch.ports import public_certificates, worker_server
from tests.certificates import Authority


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    ours = Authority(folder := tmp_path_factory.mktemp("pem"))
    key = serialization.load_pem_private_key(ours.issue("a").keyfile.read_bytes(), None)
    locked = serialization.BestAvailableEncryption(b"password")
    (folder / "locked").write_bytes(
        key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, locked)
    )
    ours.issue("old", not_after=datetime.datetime(2020, 1, 1))
    Authority(folder / "their").issue("b")
    (folder / "empty").touch()
    (folder / "junk").write_text("hunter2 é")
    return folder


def read(line, **environment):
    return read_settings(shlex.split(line), environment, pytest.fail)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve m --ssl-keyfile a.key", "TLS needs --ssl-certfile"),
        ("serve m --ssl-certfile a.pem", "holds no usable private key.*give --ssl-keyfile"),
        ("serve m --ssl-certfile absent", "--ssl-certfile absent cannot be read: No such file"),
        ("serve m --ssl-certfile their", "cannot be read: Is a directory"),
        ("serve m --ssl-certfile empty", "is empty"),
        ("serve m --ssl-certfile a.key --ssl-keyfile a.pem", "--ssl-certfile a.key holds no certificate"),
        ("serve m --ssl-certfile a.pem --ssl-keyfile junk", "--ssl-keyfile junk holds no usable private key"),
        ("serve m --ssl-certfile a.pem --ssl-keyfile old.key", "old.key is not the key of a.pem"),
        ("serve m --ssl-certfile a.pem --ssl-keyfile locked", "is encrypted"),
        ("serve m --ssl-certfile a.pem --ssl-keyfile a.key --ssl-cert-reqs 2", "needs --ssl-ca-certs"),
        ("status --router-ca-certs junk", "--router-ca-certs junk holds no certificate"),
        ("status --router-keyfile a.key", "needs --router-certfile"),
        ("decode m --cluster-certfile a.pem --cluster-keyfile a.key", "needs both"),
        ("decode m --cluster-certfile old.pem --cluster-keyfile old.key --cluster-ca-certs ca.pem", "has expired"),
        ("decode m --cluster-certfile a.pem --cluster-keyfile a.key --cluster-ca-certs their/ca.pem", "issuer"),
        ("decode m --cluster-secret hunter2 --cluster-secret-file junk", "not both"),
        ("decode m --cluster-secret-file junk", "printable ASCII"),
        ("decode m --cluster-secret-file empty", "is empty"),
        ("decode m --cluster-secret ,", "1 to 512"),
        ("decode m --advertised-address http://a:1", "neither HOST nor HOST:PORT"),
        ("decode m --advertised-address a:70000", "neither HOST nor HOST:PORT"),
        ("gateway --allowed-origins https://a.example/", "with no path"),
        ("gateway --allowed-origins [a]", "is not JSON"),
    ],
)
def test_a_wrong_setting_is_named_at_the_start(folder, monkeypatch, line, message):
    monkeypatch.chdir(folder)
    start = {
        "serve": lambda settings: public_certificates(settings.ports),
        "status": lambda settings: router_certificates(settings.connection),
        "decode": lambda settings: worker_server(settings.worker, settings.host, 0),
    }
    with pytest.raises((StartupError, UsageError), match=message) as refusal:
        settings = read(line)
        start[line.split()[0]](settings)
    assert "hunter2" not in str(refusal.value)


def test_one_file_serves_every_command(tmp_path):
    (file := tmp_path / "baton.yaml").write_text(
        "{model: m, decode: 'a:1', api-key: [one, two], ssl-certfile: a, enable-ssl-refresh: true, router-tls: true,"
        " allowed-origins: ['https://a.example', 'http://b:8'], cluster-secret: -dashed, authority: a}"
    )
    commands = {name: read(f"{name} --config {file}") for name in ("serve", "router", "decode", "gateway", "status")}
    assert commands["status"].connection.key == "one" and commands["decode"].worker.cluster_secret == "-dashed"
    assert commands["gateway"].ports.allowed_origins == ("https://a.example", "http://b:8")
    assert read("gateway", BATON_ALLOWED_ORIGINS='["*", "http://b"]').ports.allowed_origins == ("*", "http://b")


@pytest.mark.parametrize(
    ("code", "reason", "ending"),
    [
        (Code.UNAUTHENTICATED, "MISSING_API_KEY", "BATON_API_KEY"),
        (Code.PERMISSION_DENIED, "ADMIN_ONLY", "BATON_API_KEY"),
        (Code.UNAVAILABLE, "UNREACHABLE", "--router is its gRPC address"),
        (Code.UNAVAILABLE, "NO_WORKER", "its own words"),
    ],
)
def test_the_advice_fits_what_the_router_said(code, reason, ending):
    with pytest.raises(StartupError, match=f"{ending}$"), explaining_router("host:1"):
        raise RequestError(code, "its own words", reason=reason)


def test_vllms_way_to_name_a_server_is_answered_with_ours():
    with pytest.raises(UsageError, match="gRPC address as --router"):
        read_settings(["chat", "--url", "http://127.0.0.1:8000/v1"], {}, print)
