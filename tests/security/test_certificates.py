"""`fedexec certs`, and what is said about a folder that will not do."""

import shutil
import stat
from pathlib import Path

import pytest

from fedexec import ArgumentError
from fedexec.cli.main import main
from fedexec.pki.certificates import Certificate
from fedexec.pki.folders import Credentials


def certs_command(*arguments):
    return main(["certs", *map(str, arguments)])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def ca(tmp_path):
    assert certs_command("init", tmp_path / "ca") == 0
    return tmp_path / "ca"


def test_keys_are_private_and_the_authoritys_stays_at_home(ca, tmp_path):
    out = tmp_path / "a"
    assert certs_command("issue", ca, "a", "--role", "worker", "--host", "::1", "--out", out) == 0
    assert sorted(path.name for path in out.iterdir()) == ["ca.pem", "cert.pem", "key.pem"]
    for key in (ca / "ca-key.pem", out / "key.pem"):
        assert stat.S_IMODE(key.stat().st_mode) == 0o600
    secret = (ca / "ca-key.pem").read_bytes().splitlines()[2]
    assert not any(secret in content for content in contents(out).values())
    assert Credentials.load(out, "worker").certificate.names_host("[0:0::1]")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["init", "ca"], "never overwritten"),
        (["init", "a"], "never overwritten"),
        (["issue", "ca", "b", "--role", "worker", "--out", "a"], "never overwritten"),
        (["issue", "ca", "b", "--role", "worker", "--out", "ca"], "authority's key"),
        (["issue", "ca", "b", "--role", "worker", "--out", "."], "authority's key"),
        (["issue", "a", "b", "--role", "worker", "--out", "b"], "certs init"),
        (["issue", "ca", "../b", "--role", "worker", "--out", "b"], "letters"),
        (["issue", "ca", "b", "--role", "worker", "--host", "b:1", "--out", "b"], "without a port"),
    ],
)
def test_a_mistake_changes_no_file(ca, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    certs_command("issue", ca, "a", "--role", "worker", "--out", "a")
    before = contents(tmp_path)
    assert certs_command(*arguments) == 1
    assert message in capsys.readouterr().err
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["ca.pem", "cert.pem", "key.pem"])
def test_a_missing_or_damaged_file_is_named(issue, name):
    folder = issue("lab", "coordinator")
    (folder / name).write_bytes((folder / name).read_bytes()[:100])
    with pytest.raises(ArgumentError, match=f"{name} is not a .* in PEM form"):
        Credentials.load(folder, "coordinator")
    (folder / name).unlink()
    with pytest.raises(ArgumentError, match=f"{name} is missing"):
        Credentials.load(folder, "coordinator")


@pytest.mark.parametrize(
    ("name", "message"), [("ca.pem", "is foreign"), ("key.pem", "not the key")]
)
def test_mixed_up_files_are_noticed(issue, name, message):
    folder = issue("lab", "coordinator")
    shutil.copy(issue("lab", "coordinator", by="foreign") / name, folder)
    with pytest.raises(ArgumentError, match=message):
        Credentials.load(folder, "coordinator")


@pytest.mark.parametrize("line_end", [b"\r\n", b"\r"])
def test_a_certificate_survives_an_editor(issue, line_end):
    path = issue("lab", "coordinator") / "cert.pem"
    original = path.read_bytes()
    path.write_bytes(b"\xef\xbb\xbf" + original.replace(b"\n", line_end))
    assert Credentials.load(path.parent, "coordinator").certificate.pem == original


def test_expiry_is_warned_of_30_days_ahead(issue):
    assert Credentials.load(issue("a", "worker", days=31), "worker").expiry_warning() is None
    assert (
        "expires on" in Credentials.load(issue("a", "worker", days=29), "worker").expiry_warning()
    )
    with pytest.raises(ArgumentError, match="expired on"):
        Credentials.load(issue("a", "worker", days=-0.5), "worker")


def test_a_certificate_of_the_first_format_keeps_its_meaning():
    certificate = Certificate((Path(__file__).parent / "kept/cert-v1.pem").read_bytes())
    assert (certificate.name, certificate.role) == ("clinic-a", "worker")
    assert certificate.hosts == ["clinic-a", "10.0.0.7"]
