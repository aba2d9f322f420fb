"""What the docs name exists. tests/system/test_docs.py runs their commands."""

import re
import subprocess
import tomllib

import pytest
import yaml

from baton.bench.traces import read_trace
from baton.cli import vllm_flags
from tests.manual import PAGES, ROOT, Page

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

FILES = subprocess.check_output(["git", "ls-files", "--cached", "--others", "--exclude-standard"], cwd=ROOT, text=True)


@every_page
def test_make_targets_exist(page):
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    code = "\n".join([*page.commands(), *page.spans()])
    assert set(re.findall(r"\bmake ([a-z][\w-]*)", code)) <= targets


@every_page
def test_files_and_modules_exist(page):
    """A path may be given from any folder, as `core/placement.py` is. Those of a model or a user are not looked for."""
    folders = {folder for file in FILES.split() for folder in file.split("/")[:-1]}
    words = {word for code in (*page.commands(), *page.spans()) for word in re.split(r"[\s=']", code)}
    paths = {word for word in words if re.fullmatch(r"[\w./-]+", word)}
    ours = {path for path in paths if path.endswith((".py", ".h", ".cpp", ".proto")) or path.split("/")[0] in folders}
    ours = {path for path in ours if "/" in path or "." in path}
    assert not {path for path in ours if not re.search(rf"(^|/){re.escape(path.rstrip('/'))}(/|$)", FILES, re.M)}
    for module in re.findall(r"-m ((?:baton|tests)\.[\w.]+)", page.text):
        path = ROOT / ("src" if module.startswith("baton") else "") / module.replace(".", "/")
        assert path.with_suffix(".py").exists() or (path / "__main__.py").exists(), module


@every_page
def test_links_lead_somewhere(page):
    for link in (link for link in page.links() if "://" not in link):
        path, _, anchor = link.partition("#")
        target = ((ROOT / page.name).parent / path).resolve() if path else (ROOT / page.name).resolve()
        assert target.exists(), link
        assert not anchor or anchor in Page(str(target.relative_to(ROOT.resolve()))).anchors(), link


def test_the_readme_lists_every_page():
    assert {page.name for page in PAGES} - {link.partition("#")[0] for link in Page("README.md").links()} == {
        "README.md"
    }


def test_the_refused_flags_of_vllm_are_all_listed():
    section = Page("docs/from-vllm.md").text.partition("### Refused flags")[2].partition("\n## ")[0]
    listed = set(re.findall(r"`(?:--no-|--)?([\w-]+)`", section))
    refused = {name for name in vllm_flags.NAMES if vllm_flags.judge(name, "other") is not vllm_flags.Verdict.IGNORED}
    keys = {name.rpartition(".")[2] for name in refused}  # a JSON flag's keys are listed without the flag
    assert keys and not keys - listed


def test_both_traces_are_read_alike(tmp_path):
    sizes = []
    for block in Page("docs/bench.md").blocks(""):
        (file := tmp_path / "trace").write_text(block)
        sizes += [(arrival.prompt_tokens, arrival.answer_tokens) for arrival in read_trace(file)]
    assert sizes == [(600, 40)] * 2


def test_images_and_the_chart_have_the_packages_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    chart = yaml.safe_load((ROOT / "deploy/helm/baton/Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == version
    for name in ("deploy/compose/compose.yaml", "deploy/docker/Dockerfile", "docs/deployment.md"):
        assert set(re.findall(r"\bbaton:(\S+)-", (ROOT / name).read_text())) == {version}, name
