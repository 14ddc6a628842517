"""pyproject.toml declares what the package imports, with bounds."""

import ast
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
CORE = [Requirement(line) for line in PROJECT["dependencies"]]
EXTRAS = {name: list(map(Requirement, lines)) for name, lines in PROJECT["optional-dependencies"].items()}
FOR_DEVELOPERS = ("test", "tools", "browser", "gpu-compiler", "dev")
FOR_USERS = CORE + [each for name, extra in EXTRAS.items() if name not in FOR_DEVELOPERS for each in extra]
# Where a module's name is not its distribution's.
DISTRIBUTIONS = {
    "orbax": "orbax-checkpoint",
    "vl_convert": "vl-convert-python",
    "yaml": "pyyaml",
    "ruamel": "ruamel.yaml",
}


def imported_distributions(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            modules = [node.module]
        else:
            continue
        for package in {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - {"jaxtrain"}:
            yield canonicalize_name(DISTRIBUTIONS.get(package, package))


def test_every_import_is_declared_for_users():
    importers = {name: path for path in ROOT.glob("jaxtrain/**/*.py") for name in imported_distributions(path)}
    declared = {canonicalize_name(requirement.name) for requirement in FOR_USERS}
    assert "jax" in importers
    assert {name: path for name, path in importers.items() if name not in declared} == {}


def test_every_requirement_of_users_has_a_lower_bound():
    unbounded = {each.name for each in FOR_USERS if not any(bound.operator == ">=" for bound in each.specifier)}
    assert unbounded <= {"jaxtrain"}


@pytest.mark.parametrize("extra", ["cuda", "cuda13"])
def test_the_cuda_extras_repeat_the_bounds_of_jax(extra):
    (core,), (with_plugin,) = ([each for each in group if each.name == "jax"] for group in (CORE, EXTRAS[extra]))
    assert with_plugin.specifier == core.specifier
