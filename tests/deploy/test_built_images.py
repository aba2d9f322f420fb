"""The slim and cpu images of the last commit, built with buildah, and serving as their own user.

No registry of images is needed: the base is a minimal Debian with its Python, made by debootstrap. It is given this
host's certificates, and any folder of wheels in PIP_FIND_LINKS, so that it installs what the host would.
"""

import json
import os
import shutil
import ssl
import subprocess
from pathlib import Path

import psutil
import pytest
from huggingface_hub import constants, snapshot_download

from baton.v1 import inference_pb2 as pb
from tests.checkpoints import REAL_MODEL, ROOT
from tests.system.processes import SECRET, Process
from tests.system.test_install import DAYS

pytestmark = [pytest.mark.images, pytest.mark.timeout(3600)]

# These need no daemon, no cgroups and no raised limits, so they also work inside a container.
ISOLATION = ["--isolation=chroot"]
LIMITS = ["--ulimit=nofile=20000:20000", "--ulimit=nproc=4096:4096"]


class Buildah:
    """With a store of its own."""

    def __init__(self, folder):
        (folder / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
        self.command = ["buildah", f"--root={folder}/store", f"--runroot={folder}/run"]
        self.policy = f"--signature-policy={folder}/policy.json"

    def __call__(self, *arguments):
        return subprocess.check_output([*self.command, *map(str, arguments)], text=True).strip()

    def container_of(self, image):
        return self("from", "--pull=never", self.policy, *LIMITS, image)


class Container(Process):
    """Runs the image's entry point, with the host's network and its cache of models."""

    def __init__(self, buildah, target, *arguments):
        container = buildah.container_of(f"baton:{target}")
        entry_point = json.loads(buildah("inspect", container))["OCIv1"]["config"]["Entrypoint"]
        models = f"--volume={constants.HF_HUB_CACHE}:/cache/huggingface/hub:ro"
        variables = ["--env=HF_HUB_OFFLINE=1", f"--env=BATON_CLUSTER_SECRET={SECRET}"]
        self._prefix = [*buildah.command, "run", *ISOLATION, models, *variables, container, *entry_point]
        super().__init__(*arguments)

    def _launch(self, line):
        return super()._launch([*self._prefix, *line[1:]])

    def __exit__(self, *details):
        if self.popen.poll() is None:
            psutil.wait_procs([child for child in self.children() if not child.kill()], timeout=30)
        super().__exit__(*details)


def make_base(buildah, folder):
    packages = "--include=python3-venv,ca-certificates"
    subprocess.run(["debootstrap", "--variant=minbase", packages, "bookworm", folder], check=True)
    subprocess.run(["chroot", folder, "python3", "-m", "venv", "/usr/local"], check=True)
    certificates = "/etc/ssl/certs/ca-certificates.crt"
    shutil.copy(ssl.get_default_verify_paths().cafile, f"{folder}{certificates}")
    container = buildah("from", "scratch")
    buildah("copy", container, folder, "/")
    variables = ["PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", f"PIP_CERT={certificates}"]
    buildah("config", *(f"--env={each}" for each in [*variables, "PIP_FIND_LINKS=/wheels"]), container)
    buildah("commit", "--rm", buildah.policy, container, "base")


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    buildah = Buildah(folder)
    make_base(buildah, folder / "base")
    wheels = Path(os.environ.get("PIP_FIND_LINKS") or tmp_path_factory.mktemp("no wheels"))
    options = [*ISOLATION, *LIMITS, buildah.policy, "--layers", "--pull=never", f"--volume={wheels}:/wheels:ro"]
    subprocess.run(["git", "clone", "--quiet", ROOT, clone := folder / "clone"], check=True)
    options += ["--build-arg=BASE=localhost/base", f"--file={clone}/deploy/docker/Dockerfile"]
    for target in ("slim", "cpu"):
        print(buildah("build", *options, f"--target={target}", f"--tag=baton:{target}", clone))
    print(buildah("images"))
    snapshot_download(REAL_MODEL, allow_patterns=["*.json", "*.safetensors"])
    yield buildah
    buildah("rm", "--all")
    buildah("rmi", "--all", "--force")


def test_the_cpu_image_serves_on_the_native_kernels(buildah):
    with Container(buildah, "cpu", "serve", REAL_MODEL, "--split=always") as server:
        response = server.stub().Generate(DAYS)
        assert response.choices[0].text == " Wednesday" and response.routes[0].transferred_blocks
        assert server.stub().GetModelInfo(pb.GetModelInfoRequest()).exact
        assert {child.uids().real for child in server.children() if child.name() == "baton"} == {10001}


def test_the_slim_image_routes_and_translates_for_the_cpu_images_workers(buildah):
    with (
        Container(buildah, "cpu", "prefill", REAL_MODEL) as prefill,
        Container(buildah, "cpu", "decode", REAL_MODEL) as decode,
    ):
        workers = [f"--prefill={prefill.address}", f"--decode={decode.address}", "--split=always"]
        with (
            Container(buildah, "slim", "router", REAL_MODEL, *workers) as router,
            Container(buildah, "slim", "gateway", f"--router={router.address}") as gateway,
        ):
            router.worker_address("prefill"), router.worker_address("decode")
            options = {"max_tokens": 1, "temperature": 0, "extra_body": {"return_route": True}}
            answer = gateway.openai().completions.create(model=REAL_MODEL, prompt=DAYS.text, **options)
    assert answer.choices[0].text == " Wednesday" and answer.routes[0]["transferred_blocks"]


def test_the_slim_image_has_no_torch(buildah):
    packages = buildah("run", *ISOLATION, buildah.container_of("baton:slim"), "pip", "freeze")
    assert "fastapi==" in packages and "torch==" not in packages
