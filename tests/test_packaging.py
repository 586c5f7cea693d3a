"""What the sdist holds, and the wheel that is built from it. `make test-install` goes on to install and train."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from ding_llm import InputError, errors

ROOT = Path(__file__).parents[1]
PLACES = {"ding_llm": "ding_llm", "middleware": "ding_llm/middleware", "policies": "ding_llm/policies"}
STRAYS = ["runs/a/config.yaml", "demos/runs/a/config.yaml", "policies/__pycache__/a.pyc", "tests/__pycache__/a.pyc"]


def sources(folder):
    return {each for each in folder.rglob("*") if each.is_file() and "__pycache__" not in each.parts}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A copy of the checkout that has been worked in, with both archives in its dist/."""
    copy = tmp_path_factory.mktemp("built") / "source"
    ignored = shutil.ignore_patterns(".venv*", ".git", ".*_cache", "__pycache__", "*.egg-info", "build", "dist", "runs")
    shutil.copytree(ROOT, copy, ignore=ignored, symlinks=True)
    for name in STRAYS:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        (copy / name).touch()
    command = [sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check"]
    result = subprocess.run(command, cwd=copy, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    zipfile.ZipFile(next(copy.glob("dist/*.whl"))).extractall(copy / "dist/wheel")
    return copy


def requirements(distribution, extras=("",)):
    listed = map(Requirement, distribution.requires or ())
    return [each for each in listed if not each.marker or any(each.marker.evaluate({"extra": name}) for name in extras)]


def names(listed):
    return {canonicalize_name(each.name) for each in listed}


def imported(nodes):
    found = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    found += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    return {name.partition(".")[0] for name in found} - sys.stdlib_module_names - {"ding_llm"}


# One test, so that several test processes do not each build the archives.
@pytest.mark.slow
def test_archives(built):
    wheel = built / "dist/wheel"
    (distribution,) = metadata.distributions(path=[str(wheel)])
    check_files(built, wheel)
    check_requirements(distribution, wheel)
    code = "import ding_llm.cli as cli; print(cli.__file__); cli.main(['--version'])"
    environment = os.environ | {"PYTHONPATH": str(wheel)}
    result = subprocess.run([sys.executable, "-S", "-c", code], env=environment, capture_output=True, text=True)
    assert result.stdout.splitlines() == [str(wheel / "ding_llm/cli/__init__.py"), f"ding-llm {distribution.version}"]
    assert [(each.name, each.value) for each in distribution.entry_points] == [("ding-llm", "ding_llm.cli:main")]


def check_files(built, wheel):
    expected = {Path(PLACES[top], each.relative_to(built / top)) for top in PLACES for each in sources(built / top)}
    shipped = {each.relative_to(wheel) for each in wheel.rglob("*") if each.is_file()}
    assert {each for each in shipped if not each.parts[0].endswith(".dist-info")} == expected
    assert {
        Path("ding_llm", name) for name in ("py.typed", "studio/config_form.js", "studio/config_form.css")
    } <= shipped
    with tarfile.open(next(built.glob("dist/*.tar.gz"))) as sdist:
        listed = {name.partition("/")[2] for name in sdist.getnames()}
    wanted = {str(each.relative_to(built)) for top in ("demos", "docs", "tests") for each in sources(built / top)}
    wanted = {each for each in wanted - set(STRAYS) if "/." not in each}
    assert wanted | {"Makefile", "constraints.txt"} <= listed and not listed & set(STRAYS)


def check_requirements(distribution, wheel):
    extras = set(distribution.metadata.get_all("Provides-Extra")) - {"dev"}
    assert extras == set(errors._EXTRAS)
    declared, providers = names(requirements(distribution, extras)), metadata.packages_distributions()
    for file in wheel.rglob("*.py"):
        for module in imported(list(ast.walk(ast.parse(file.read_bytes())))):
            assert declared & set(map(canonicalize_name, providers.get(module, [module]))), f"{file} imports {module}"
    waiting, pulled_in = requirements(distribution), set()
    while waiting:
        if (key := (canonicalize_name((each := waiting.pop()).name), *sorted(each.extras))) not in pulled_in:
            pulled_in.add(key)
            waiting += requirements(metadata.distribution(each.name), ("", *each.extras))
    core = {name for name, *_ in pulled_in}
    assert "sympy" in core and not core & {"ray", "vllm", "streamlit", "wandb", "jupyterlab"}


def test_missing_extra_is_installed_by_its_own_packages():
    with pytest.raises(InputError, match=r'Run: pip install "ray>=[\d.]+" \(in a checkout: pip install "\.\[ray\]"\)'):
        errors.import_extra("not_installed", "ray", "This")
    with pytest.raises(InputError, match=r"Run: pip install gem-llm$"):
        errors.import_extra("not_installed", "gem-llm", "This")


def test_no_message_has_an_install_command_that_needs_a_checkout_or_pypi():
    files = {each for top in PLACES for each in (ROOT / top).rglob("*.py")} - {ROOT / "ding_llm/errors.py"}
    assert [each for each in files if re.search(r"""["' ](\.|ding.llm)\[\w""", each.read_text(encoding="utf-8"))] == []
