"""Checks against SeaweedFS and Azurite, which verify signatures. Only `make test-servers` runs this file."""

import base64
import json
import os
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta

import boto3
import pytest
from azure.storage import blob
from s3_support import KEY, SECRET, every_kind, same_batches
from support import loader

import rowfeed as rf

AZURE_KEY = base64.b64encode(SECRET.encode()).decode()


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def running(command, port, **environment):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | environment, **quiet) as server:
        try:
            while True:
                assert server.poll() is None, f"{command[0]} has ended"
                with socket.socket() as probe:
                    if not probe.connect_ex(("127.0.0.1", port)):
                        break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return every_kind(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def seaweed(tmp_path_factory, local):
    folder = tmp_path_factory.mktemp("seaweed")
    rights = [f"{right}:bucket/team/{name}/*" for right in ("Read", "List", "Write") for name in ("data", "out")]
    access = {
        "identities": [
            {"name": "admin", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]},
            {"name": "team", "credentials": [{"accessKey": "TEAM", "secretKey": SECRET}], "actions": rights},
        ],
    }
    (folder / "s3.json").write_text(json.dumps(access))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    command = [
        *("weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
        *("-master.volumeSizeLimitMB=64", "-volume.max=50", "-s3", "-s3.port.iceberg=0", "-s3.domainName=s3.test"),
        f"-s3.config={folder / 's3.json'}",
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    with running(command, ports["s3.port"]) as endpoint:
        keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "region_name": "us-east-1"}
        client = boto3.client("s3", endpoint_url=endpoint, **keys)
        client.create_bucket(Bucket="bucket")
        for file in local.iterdir():
            for name in ("data", "other"):
                client.put_object(Bucket="bucket", Key=f"team/{name}/{file.name}", Body=file.read_bytes())
        yield endpoint


@pytest.fixture(scope="module")
def azurite(tmp_path_factory, local):
    (port,) = free_ports(1)
    command = ["azurite-blob", "--blobHost=127.0.0.1", f"--blobPort={port}", "--inMemoryPersistence"]
    switches = ["--disableTelemetry", "--skipApiVersionCheck"]
    with running([*command, *switches], port, AZURITE_ACCOUNTS=f"account:{AZURE_KEY}") as endpoint:
        connection = f"AccountName=account;AccountKey={AZURE_KEY};BlobEndpoint={endpoint}/account;"
        with blob.ContainerClient.from_connection_string(connection, "container") as container:
            container.create_container()
            for file in local.iterdir():
                container.upload_blob(f"team/data/{file.name}", file.read_bytes())
        yield f"{endpoint}/account"


def check_read(local, url, **options):
    dataset = rf.ParquetDataset(url, storage_options=options)
    same_batches(loader(local, 500, shuffle=True), loader(dataset, 500, shuffle=True))


def check_write(local, url, **options):
    rf.reshard(local, url, processes=0, storage_options=options)
    same_batches(loader(local, 500), loader(rf.ParquetDataset(url, storage_options=options), 500))


def test_s3_with_a_profile(seaweed, local, tmp_path):
    keys = f"aws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}"
    (tmp_path / "config").write_text(f"[profile work]\n{keys}\nregion = us-east-1\nendpoint_url = {seaweed}\n")
    check_read(local, "s3://bucket/team/data", profile="work")
    with pytest.raises(PermissionError, match="403"):
        check_read(local, "s3://bucket/team/data", endpoint=seaweed, key=KEY, secret="wrong")


def test_s3_with_keys_for_two_folders(seaweed, local):
    options = {"endpoint": seaweed, "key": "TEAM", "secret": SECRET}
    for ending in ("", "/*.parquet"):
        check_read(local, f"s3://bucket/team/data{ending}", **options)
    check_write(local, "s3://bucket/team/out", **options)
    for path in ("team", "team/other", "team/other/part-0.parquet"):
        with pytest.raises(PermissionError, match="403"):
            check_read(local, f"s3://bucket/{path}", **options)


def test_s3_with_virtual_hosts(seaweed, local):
    # As its own proxy, the server is reached under a name that no resolver knows.
    options = {"endpoint": "http://s3.test", "proxy_url": seaweed, "key": KEY, "secret": SECRET}
    check_read(local, "s3://bucket/team/data", virtual_hosted_style_request=True, **options)


def test_azure_with_a_connection_string(azurite, local, monkeypatch):
    connection = f"AccountName=account;AccountKey={AZURE_KEY};BlobEndpoint={azurite};"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection)
    for ending in ("", "/*.parquet"):
        check_read(local, f"az://container/team/data{ending}")
    check_write(local, "az://container/team/out")
    for missing in ("az://container/team/absent", "az://absent/team"):
        with pytest.raises(FileNotFoundError, match="absent"):
            check_read(local, missing)


def test_azure_with_a_signature_or_a_wrong_key(azurite, local):
    expiry = datetime.now(UTC) + timedelta(hours=1)
    signature = blob.generate_container_sas("account", "container", AZURE_KEY, permission="rl", expiry=expiry)
    options = {"endpoint": azurite, "account_name": "account"}
    check_read(local, "az://container/team/data", sas_token=signature, **options)
    with pytest.raises(PermissionError, match="403"):
        check_read(local, "az://container/team/data", account_key=AZURE_KEY[4:], **options)
