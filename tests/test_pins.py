"""constraints.txt can be installed from wheels alone, wherever docs/running.md says that Baton installs.

uv reads no setting of pip's, so a torch that happens to lie on this host cannot hide a conflict.
"""

import re
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.checkpoints import ROOT
from tests.uv import uv

pytestmark = pytest.mark.install

CLASSIFIERS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["classifiers"]
PYTHONS = re.findall(r"Python :: (3\.\d+)", " ".join(CLASSIFIERS))
LINUX = ["x86_64-manylinux_2_31", "aarch64-manylinux_2_31"]
PINS = [Requirement(line) for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]


def resolve(platform, python, extra, *options):
    """The names of the packages that would be installed, each of which must have a pin."""
    target = [f"--python-platform={platform}", f"--python-version={python}", "--only-binary=:all:"]
    inputs = ["pyproject.toml", f"--extra={extra}", "--constraint=constraints.txt", *options]
    output = uv("pip", "compile", "--no-header", "--no-annotate", *target, *inputs, MACOSX_DEPLOYMENT_TARGET="14.0")
    resolved = output.split()
    assert set(resolved) <= {f"{pin.name}{pin.specifier}" for pin in PINS}, "run make pins"
    return {Requirement(line).name for line in resolved}


@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize("platform", [*LINUX, "aarch64-apple-darwin"])
def test_the_pins_resolve_with_the_indexs_own_torch(platform, python):
    packages = resolve(platform, python, "dev")  # which holds every other extra
    assert "torch" in packages and ("nvidia-cublas" in packages) == (platform in LINUX)


@pytest.mark.parametrize("platform", LINUX)
def test_nothing_but_torch_brings_cuda(platform, tmp_path):
    """A torch for the CPU only depends on a part of what the index's own does, so the same pins serve it."""
    (torch := tmp_path / "torch.txt").write_text("torch")
    beside_torch = resolve(platform, PYTHONS[0], "all", f"--excludes={torch}")
    assert "transformers" in beside_torch
    assert not [name for name in beside_torch if name.startswith(("torch", "triton", "nvidia", "cuda"))]
