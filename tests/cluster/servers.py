"""S3 and PostgreSQL, listening on the bridge that joins the nodes."""

import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

from pyarrow import fs

from tests.commands import wait_until

BRIDGE = "10.77.0.1"
BUCKET = "sweeps"
S3_ENVIRONMENT = {
    "AWS_ENDPOINT_URL": f"http://{BRIDGE}:8333",
    "AWS_ACCESS_KEY_ID": "test-key-id-4410",
    "AWS_SECRET_ACCESS_KEY": "test-secret-key-7719",
    "AWS_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def program(name):
    found = [
        *Path("/usr/lib/postgresql").glob(f"*/bin/{name}"),
        shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin"),
    ]
    assert found[0], f"{name} is not installed. CONTRIBUTING.md lists what make test-cluster needs."
    return str(found[0])


@contextlib.contextmanager
def running(command, log):
    with log.open("ab") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, cwd=log.parent)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextlib.contextmanager
def s3_server(folder):
    """Yields a client of its own, so that tests do not read S3 through the code that they test."""
    keys = {
        "accessKey": S3_ENVIRONMENT["AWS_ACCESS_KEY_ID"],
        "secretKey": S3_ENVIRONMENT["AWS_SECRET_ACCESS_KEY"],
    }
    identity = {"name": "tests", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = [program("weed"), "server", f"-dir={folder}", f"-ip={BRIDGE}", "-master.telemetry=false"]
    command += ["-master.volumeSizeLimitMB=64", "-volume.max=64", "-s3", f"-s3.config={folder}/s3.json"]
    client = fs.S3FileSystem(endpoint_override=S3_ENVIRONMENT["AWS_ENDPOINT_URL"], allow_bucket_creation=True)

    def takes_files():
        with contextlib.suppress(OSError):
            client.create_dir(BUCKET)
            with client.open_output_stream(f"{BUCKET}/ready") as stream:
                stream.write(b"yes")
            return True

    with running(command, folder / "weed.log") as server:
        wait_until(takes_files, server)
        yield client


@contextlib.contextmanager
def postgresql(folder):
    as_user = ["unshare", "--map-user=1000", "--map-group=1000"]  # it refuses to run as root
    subprocess.run([*as_user, program("initdb"), "-U", "mlflow", "-A", "trust", folder / "data"], check=True)
    command = [*as_user, program("postgres"), "-D", folder / "data", "-k", "", "-h", "127.0.0.1", "-F"]
    with running(command, folder / "postgres.log") as server:
        wait_until(lambda: not subprocess.run([program("pg_isready"), "-qh", "127.0.0.1"]).returncode, server)
        yield "postgresql+psycopg2://mlflow@127.0.0.1/postgres"
