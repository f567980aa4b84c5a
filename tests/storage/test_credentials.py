"""Each cloud's ways to log in. Every service that gives out credentials is a small one on loopback."""

import base64
import ipaddress
import json
import os
import ssl
import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import certifi
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from s3_support import KEY, SECRET, Handler, Proxy, Server
from support import ids, loader, write

import rowfeed as rf


class Answers(Handler):
    """Answers with the JSON in `server.answers` for the path's last part, and otherwise with 400."""

    def do_GET(self):
        request = self.parsed()
        self.rfile.read(int(request.headers.get("content-length", 0)))
        self.server.requests.append(request)
        answer = self.server.answers.get(request.path.partition("?")[0].rpartition("/")[2])
        body = json.dumps(answer or {"error": "invalid_request", "error_description": "Identity not found"}).encode()
        self.reply(200 if answer else 400, {"Content-Type": "application/json"}, body)

    do_POST = do_PUT = do_GET


@pytest.fixture(autouse=True)
def issuer(monkeypatch):
    """The service that gives out credentials. It also stands in for the metadata services of AWS and Azure."""
    with Server(Answers) as server:
        server.answers = {}
        for name in ("AWS_METADATA_ENDPOINT", "AWS_EC2_METADATA_SERVICE_ENDPOINT", "AZURE_POD_IDENTITY_AUTHORITY_HOST"):
            monkeypatch.setenv(name, server.endpoint)
        yield server


@pytest.fixture
def url(s3, tmp_path):
    return s3.upload(write(tmp_path / "a.parquet", {"id": [7]}), "a.parquet")


def uninstall(monkeypatch, *packages):
    for name in [*packages, *sys.modules]:
        if any(f"{name}.".startswith(f"{package}.") for package in packages):
            monkeypatch.setitem(sys.modules, name, None)


def authorization(s3, url, **options):
    """Read the file, and return the one Authorization header of all requests."""
    s3.proxy.requests.clear()
    assert ids(loader(rf.ParquetDataset(url, storage_options=options), 9)) == [7]
    (header,) = {request.headers.get("authorization", "").partition(",")[0] for request in s3.proxy.requests}
    return header


def in_an_hour():
    return f"{datetime.now(UTC) + timedelta(hours=1):%Y-%m-%dT%H:%M:%SZ}"


def private_pem(key):
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def with_tls(server, path):
    """Make a server speak HTTPS, and write the certificate that its clients must trust to `path`."""
    key, name, day = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test"), timedelta(1)
    now, address = datetime.now(UTC), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(x509.SubjectAlternativeName([address]), False).sign(key, hashes.SHA256())
    path.write_bytes(certificate.public_bytes(serialization.Encoding.PEM))
    path.with_suffix(".key").write_bytes(private_pem(key))
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(path, path.with_suffix(".key"))
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    server.endpoint = server.endpoint.replace("http", "https")
    return server


WITHOUT = {"boto3": [], "botocore": ["boto3", "obstore.auth.boto3"], "neither": ["boto3", "botocore"]}


class TestAws:
    @pytest.mark.parametrize("installed", WITHOUT)
    def test_profiles_are_read_and_the_metadata_service_is_left_alone(
        self, s3, url, issuer, tmp_path, monkeypatch, installed
    ):
        uninstall(monkeypatch, *WITHOUT[installed])
        monkeypatch.setenv("AWS_ENDPOINT_URL", s3.proxy.endpoint)
        with pytest.raises(PermissionError, match="403.*No credentials were found"):
            rf.ParquetDataset(url)
        s3.make_public("a.parquet")
        assert not authorization(s3, url)

        (tmp_path / "credentials").write_text(f"[work]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n")
        assert KEY in authorization(s3, url, profile="work")
        assert not authorization(s3, url, profile="work", anon=True)
        with pytest.raises(ValueError, match="play"):
            rf.ParquetDataset(url, storage_options={"profile": "play"})
        monkeypatch.setenv("AWS_PROFILE", "play")
        assert KEY in authorization(s3, url, **s3.options)
        assert not issuer.requests

    @pytest.mark.parametrize(
        "endpoint", ["endpoint_url = {}", "services = mine\n[services mine]\ns3 =\n  endpoint_url = {}"]
    )
    def test_a_profile_gives_the_endpoint_and_region(self, s3, url, tmp_path, monkeypatch, endpoint):
        keys = f"aws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}"
        (tmp_path / "config").write_text(
            f"[profile work]\n{keys}\nregion = eu-north-1\n{endpoint.format(s3.proxy.endpoint)}\n"
        )
        # If the profile were passed over, the requests would still stay on this machine.
        options = {"proxy_url": s3.proxy.endpoint, "max_retries": 0}
        monkeypatch.setattr("pyarrow.fs.resolve_s3_region", None)
        assert "/eu-north-1/" in authorization(s3, url, profile="work", **options)
        monkeypatch.setenv("AWS_PROFILE", "work")
        assert "/us-west-2/" in authorization(s3, url, region="us-west-2", **options)

    def test_a_profile_gives_the_certificates_to_trust(self, s3, url, tmp_path):
        with with_tls(Proxy(s3.proxy.upstream_port), tmp_path / "server.pem") as s3.proxy:
            options = s3.options | {"endpoint_url": s3.proxy.endpoint}
            with pytest.raises(rf.DataError, match="certificate is not trusted"):
                authorization(s3, url, **options)
            (tmp_path / "all.pem").write_bytes(
                Path(certifi.where()).read_bytes() + (tmp_path / "server.pem").read_bytes()
            )
            (tmp_path / "config").write_text(f"[default]\nca_bundle = {tmp_path / 'all.pem'}\n")
            assert KEY in authorization(s3, url, **options)

    def test_a_container_gives_credentials(self, s3, url, issuer, monkeypatch):
        keys = {"AccessKeyId": "ASIATASK", "SecretAccessKey": SECRET, "Token": "t", "Expiration": in_an_hour()}
        issuer.answers["task"] = keys
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{issuer.endpoint}/task")
        monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN", "let-me-in")
        assert "ASIATASK" in authorization(s3, url, endpoint=s3.proxy.endpoint)
        assert [request.headers["authorization"] for request in issuer.requests] == ["let-me-in"]
        uninstall(monkeypatch, "boto3", "botocore")
        with pytest.raises(ImportError, match=r"rowfeed\[s3\]"):
            authorization(s3, url, endpoint=s3.proxy.endpoint)

    def test_keys_that_expire_are_renewed(self, s3, url, issuer, monkeypatch):
        monkeypatch.setattr("rowfeed._storage.credentials.aws._KEYS_KEPT", timedelta(0))
        soon = f"{datetime.now(UTC) + timedelta(minutes=5):%Y-%m-%dT%H:%M:%SZ}"
        issuer.answers["task"] = {"AccessKeyId": "ASIAOLD", "SecretAccessKey": SECRET, "Token": "t", "Expiration": soon}
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{issuer.endpoint}/task")
        dataset = rf.ParquetDataset(url, storage_options={"endpoint": s3.proxy.endpoint})
        issuer.answers["task"]["AccessKeyId"] = "ASIANEW"
        s3.proxy.fault = lambda request: 403 if "ASIAOLD" in request.headers["authorization"] else None
        assert ids(loader(dataset, 9)) == [7]

    def test_a_provider_that_fails_is_named(self, s3, url):
        def provider():
            raise RuntimeError("the vault is sealed")

        options = {"endpoint": s3.proxy.endpoint, "credential_provider": provider, "max_retries": 1}
        with pytest.raises(PermissionError, match="could not be renewed.*vault is sealed"):
            rf.ParquetDataset(url, storage_options=options)


class TestGoogle:
    @pytest.fixture
    def url(self, url):
        return url.replace("s3://", "gs://")

    @pytest.fixture
    def federated(self, issuer, tmp_path):
        (tmp_path / "subject").write_text("from-another-cloud")
        issuer.answers["token"] = {"access_token": "federated", "expires_in": 3600, "token_type": "Bearer"}
        return {
            "type": "external_account",
            "audience": "//iam.googleapis.com/projects/1/locations/global/workloadIdentityPools/p/providers/p",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": f"{issuer.endpoint}/token",
            "credential_source": {"file": str(tmp_path / "subject")},
        }

    @pytest.fixture(autouse=True)
    def _no_other_host(self, issuer, monkeypatch):
        """Send what google-auth may ask of Google's own hosts to the issuer, which refuses it."""
        monkeypatch.setenv("https_proxy", issuer.endpoint)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "project")

    @pytest.mark.filterwarnings("ignore:The load_credentials_from_file method is deprecated")
    @pytest.mark.parametrize("place", ["variable", "gcloud", "option"])
    def test_federated_and_impersonated_credentials(self, s3, url, issuer, federated, tmp_path, monkeypatch, place):
        file = tmp_path / ("application_default_credentials.json" if place == "gcloud" else "login.json")
        options = {"endpoint": s3.proxy.endpoint} | ({"token": str(file)} if place == "option" else {})
        if place == "variable":
            monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(file))
        file.write_text(json.dumps(federated))
        assert authorization(s3, url, **options) == "Bearer federated"
        # google-auth impersonates only over HTTPS.
        with with_tls(Server(Answers), tmp_path / "server.pem") as iam:
            monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "server.pem"))
            iam.answers = {"robot:generateAccessToken": {"accessToken": "impersonated", "expireTime": in_an_hour()}}
            robot = f"{iam.endpoint}/v1/projects/-/serviceAccounts/robot:generateAccessToken"
            file.write_text(json.dumps(federated | {"service_account_impersonation_url": robot}))
            assert authorization(s3, url, **options) == "Bearer impersonated"
        assert iam.requests[-1].headers["authorization"] == "Bearer federated"

    def test_a_login_that_cannot_be_used_is_explained(self, s3, url, issuer, federated, tmp_path, monkeypatch):
        options = {"endpoint": s3.proxy.endpoint}
        with pytest.raises(PermissionError, match="No credentials were found.*gcloud auth application-default login"):
            authorization(s3, url, **options)
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "login.json"))
        with pytest.raises(ValueError, match="login.json is not a readable file"):
            authorization(s3, url, **options)
        (tmp_path / "login.json").write_text(json.dumps(federated))
        issuer.answers.clear()
        with pytest.raises(ValueError, match="Google credentials cannot be loaded.*invalid_request"):
            authorization(s3, url, **options)
        uninstall(monkeypatch, "google.auth")
        with pytest.raises(ImportError, match=r"rowfeed\[gcs\]"):
            authorization(s3, url, **options)
        s3.make_public("a.parquet")
        assert not authorization(s3, url, anon=True, **options)

    @pytest.mark.parametrize("has_extra", [True, False])
    def test_a_service_account_needs_no_extra(self, s3, url, issuer, tmp_path, monkeypatch, has_extra):
        pem = private_pem(rsa.generate_private_key(65537, 2048)).decode()
        account = {"type": "service_account", "private_key": pem, "private_key_id": "1", "client_email": "robot@a.test"}
        (tmp_path / "key.json").write_text(json.dumps(account | {"token_uri": f"{issuer.endpoint}/token"}))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
        issuer.answers["token"] = {"access_token": "exchanged", "expires_in": 3600}
        if not has_extra:
            uninstall(monkeypatch, "google.auth")
        # obstore signs a JSON Web Token itself.
        expected = "Bearer exchanged" if has_extra else "Bearer eyJ"
        assert authorization(s3, url, endpoint=s3.proxy.endpoint).startswith(expected)


class TestAzure:
    KEY = base64.b64encode(SECRET.encode()).decode()

    @pytest.fixture
    def url(self, s3, url, tmp_path, monkeypatch):
        s3.proxy.fault = lambda request: None if "authorization" in request.headers else 401
        monkeypatch.setenv("PATH", str(tmp_path))
        return url.replace("s3://", "az://")

    @pytest.mark.skipif(os.name != "posix", reason="the stand-in for `az` is a shell script")
    def test_az_login(self, s3, url, tmp_path, monkeypatch):
        monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", "account")
        with pytest.raises(PermissionError, match="No credentials were found. Run `az login`"):
            authorization(s3, url, endpoint=s3.proxy.endpoint)
        token = {"accessToken": "from-az", "expires_on": int(time.time()) + 3600}
        (tmp_path / "az").write_text(f"#!/bin/sh\necho '{json.dumps(token)}'\n")
        (tmp_path / "az").chmod(0o755)
        assert authorization(s3, url, endpoint=s3.proxy.endpoint) == "Bearer from-az"

    def test_a_managed_identity(self, s3, url, issuer):
        expiry = {"expires_on": str(int(time.time()) + 3600), "expires_in": "3600"}
        issuer.answers["token"] = {"access_token": "managed", "resource": "https://storage.azure.com"} | expiry
        assert authorization(s3, url, endpoint=s3.proxy.endpoint, account_name="account") == "Bearer managed"

    def test_the_variables_of_the_azure_cli(self, s3, url, issuer, monkeypatch):
        monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", "first")
        monkeypatch.setenv("AZURE_STORAGE_KEY", self.KEY)
        assert signer(s3, url, endpoint=s3.proxy.endpoint) == {"SharedKey first"}
        connection = f"AccountName=second;AccountKey={self.KEY};BlobEndpoint={s3.proxy.endpoint}/;"
        assert signer(s3, url, connection_string=connection) == {"SharedKey second"}
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection)
        assert signer(s3, url) == {"SharedKey second"}
        assert not issuer.requests
        with pytest.raises(PermissionError, match="No credentials were found"):
            signer(s3, url, endpoint=s3.proxy.endpoint, account_name="third")


def signer(s3, url, **options):
    s3.proxy.requests.clear()
    rf.ParquetDataset(url, storage_options=options)
    return {request.headers["authorization"].partition(":")[0] for request in s3.proxy.requests}
