"""The compose files: valid, and their services' own commands make a working cluster."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import yaml

from tests.cluster_support import ROOT, wait_until
from tests.namespaces import isolated_host

PLAIN = ["docker-compose.yml"]
TLS = ["docker-compose.yml", "docker-compose.tls.yml"]


def make_certificates(folder):
    if shutil.which("openssl") is None or os.name != "posix":
        pytest.skip("needs openssl and POSIX permissions")
    command = ["sh", ROOT / "docker/make-certificates.sh", folder]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.skipif(shutil.which("docker-compose") is None, reason="needs docker-compose")
@pytest.mark.parametrize("files", [PLAIN, TLS], ids=["plain", "tls"])
def test_compose_accepts_the_files_and_publishes_on_loopback_only(files):
    options = [f"--file={name}" for name in files]
    text = subprocess.check_output(
        ["docker-compose", *options, "config", "--format=json"], cwd=ROOT
    )
    services = json.loads(text)["services"]
    assert [port["host_ip"] for port in services["scheduler"]["ports"]] == ["127.0.0.1"] * 2
    # Either would keep a service from scaling.
    assert not {"ports", "container_name"} & (services["worker"].keys() | services["client"].keys())
    assert services["worker"]["depends_on"]["scheduler"]["condition"] == "service_healthy"
    for service in services.values():
        assert service["mem_limit"]
        assert [volume["source"] for volume in service["volumes"]] == ["data"]


def test_the_image_drops_root_and_copies_only_what_the_build_is_sent():
    dockerfile = (ROOT / "Dockerfile").read_text("utf-8")
    assert re.findall(r"^USER (\S+)", dockerfile, re.MULTILINE) == ["dstack"]
    copied = " ".join(re.findall(r"^COPY (.+) \S+$", dockerfile, re.MULTILINE)).split()
    sent = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text("utf-8"), re.MULTILINE)
    assert sorted(copied) == sorted(sent)
    assert all((ROOT / name).exists() for name in copied)


def test_certificates_are_private_and_never_overwritten(tmp_path):
    assert make_certificates(tmp_path / "my certs").returncode == 0
    assert (tmp_path / "my certs").stat().st_mode & 0o077 == 0
    before = (tmp_path / "my certs/ca.pem").read_text("utf-8")
    assert "PRIVATE" not in before
    assert "exists" in make_certificates(tmp_path / "my certs").stderr
    assert (tmp_path / "my certs/ca.pem").read_text("utf-8") == before


class Services:
    """Runs services on one host that goes by the name "scheduler"."""

    def __init__(self, host, files, folder):
        self.host, self._folder = host, folder
        self._layers = [yaml.safe_load((ROOT / name).read_text("utf-8")) for name in files]
        (folder / "hosts").write_text("127.0.0.1 localhost scheduler\n")
        host.run("mount", "--bind", folder / "hosts", "/etc/hosts")
        # Dask picks the address to listen on by the route to the outside.
        host.run("ip", "route", "add", "default", "dev", "lo", "src", "127.0.0.1")

    def spec(self, name):
        """Return a service's command and variables, with its mounts as local folders."""
        mounts = {"/data": self._folder / "data"}
        variables = {}
        for layer in self._layers:
            variables |= layer["services"][name]["environment"]
            for secret in layer["services"][name].get("secrets", []):
                mounts[f"/run/secrets/{secret}"] = self._folder / layer["secrets"][secret]["file"]

        def local(text):
            for inside, outside in mounts.items():
                text = text.replace(inside, str(outside)) if text.startswith(inside) else text
            return text

        variables = {key: local(value) for key, value in variables.items()}
        variables["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        return [local(word) for word in self._layers[0]["services"][name]["command"]], variables

    def start(self, name):
        command, variables = self.spec(name)
        with open(self._folder / "log", "a") as log:
            self.host.start(*command, env=variables, stdout=log)

    def healthy(self):
        _, *command = self._layers[0]["services"]["scheduler"]["healthcheck"]["test"]
        return self.host.run(*command, env=self.spec("scheduler")[1], check=False)[0] == 0

    def start_cluster(self):
        assert not self.healthy()
        self.start("scheduler")
        wait_until(self.healthy, pause=0.5)
        self.start("worker")

    def run_example(self):
        self.start_cluster()
        command, variables = self.spec("client")
        output = self.host.run(*command, env=variables)[1]
        assert float(re.search(r"accuracy: (\S+)", output)[1]) > 0.95
        assert os.listdir(self._folder / "data/cache")
        return output


@pytest.mark.slow
def test_without_tls_the_client_reaches_the_worker(tmp_path):
    """The example itself runs in the next test, by the same commands."""
    program = "import distributed; c = distributed.Client(); c.wait_for_workers(1); print(c)"
    with isolated_host() as host:
        services = Services(host, PLAIN, tmp_path)
        services.start_cluster()
        output = host.run(sys.executable, "-c", program, env=services.spec("client")[1])[1]
    assert re.search("tcp://.*:8786.* processes=1", output)


STRANGER = """
import sys, dask
from sklearn.dummy import DummyRegressor
from dstack import StackingRegressor

ours, theirs = sys.argv[1:]
def refused(address, cert=None):
    tls = {"ca-file": ours + "/ca.pem", "client.cert": cert}
    tls = {f"distributed.comm.tls.{key}": value for key, value in tls.items()}
    with dask.config.set({"dstack.scheduler-timeout": 1, **tls}):
        try:
            StackingRegressor([("a", DummyRegressor())], scheduler=address).fit([[0]] * 9, [0] * 9)
        except ConnectionError as error:
            return address in str(error)
assert refused("tls://scheduler:8786")
assert refused("tls://scheduler:8786", theirs + "/client.pem")
assert refused("tcp://scheduler:8786")
"""


@pytest.mark.slow
def test_with_tls_the_example_runs_and_strangers_are_turned_away(tmp_path):
    make_certificates(tmp_path / "certs")
    make_certificates(tmp_path / "other")
    with isolated_host() as host:
        assert re.search("tls://.*: 24 fits", Services(host, TLS, tmp_path).run_example())
        host.run(sys.executable, "-c", STRANGER, tmp_path / "certs", tmp_path / "other")
