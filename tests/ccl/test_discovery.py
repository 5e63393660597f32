"""Where the library is looked for, and what is said when none is usable."""

import dataclasses
import os
import shutil
import subprocess
import sys

import pytest

from ccl_session import BackendUnavailableError
from ccl_session.backends.ccl.discovery import load_library
from ccl_session.backends.ccl.vendors import VENDORS
from tests.ccl.processes import in_new_process


def discover(backend, setting, site, prefix, variables):
    """Looks on a machine that has nothing but what the test laid out."""
    vendor = VENDORS[backend] = dataclasses.replace(VENDORS[backend], system_roots=())
    for name in vendor.root_variables:
        os.environ.pop(name, None)
    os.environ.update(variables)
    sys.path[:], sys.prefix = [site], prefix
    library = load_library(backend, setting)
    return library.path, library.version_text, library.has("ncclCommSplit")


@pytest.fixture
def find(tmp_path):
    def find(backend, setting=None, **variables):
        places = str(tmp_path / "site"), str(tmp_path / "prefix")
        variables = {name: str(value) for name, value in variables.items()}
        return in_new_process(discover, backend, setting and str(setting), *places, variables)

    return find


@pytest.fixture
def install(build, tmp_path):
    def install(variant, folder):
        (tmp_path / folder).mkdir(parents=True)
        return shutil.copy(build.path(variant), tmp_path / folder)

    return install


@pytest.mark.parametrize(
    ("backend", "folder", "variable"),
    [
        ("nccl", "site/nvidia/nccl/lib", None),
        ("rccl", "site/_rocm_sdk_libraries_gfx94X_dcgpu/lib", None),
        ("nccl", "prefix/lib", None),
        ("nccl", "root/lib", "CONDA_PREFIX"),
        ("rccl", "root/lib", "ROCM_PATH"),
    ],
)
def test_each_place_is_searched(find, install, tmp_path, backend, folder, variable):
    path = install(backend, folder)
    assert find(backend, **({variable: tmp_path / "root"} if variable else {}))[0] == path


def test_the_systems_loader_is_asked_and_its_choice_is_reported(build):
    script = (
        "import sys; from ccl_session.backends.ccl.discovery import load_library\n"
        "sys.path[:], sys.prefix = [], '/nowhere'; print(load_library('rccl').path)"
    )
    roots = VENDORS["rccl"].root_variables
    variables = {name: value for name, value in os.environ.items() if name not in roots}
    variables["LD_LIBRARY_PATH"] = str(build.path("rccl").parent)
    found = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)
    assert found.strip() == str(build.path("rccl"))


def test_a_wheel_comes_before_conda(find, install):
    install("nccl", "prefix/lib")
    path = install("nccl-2.23", "site/nvidia/nccl/lib")
    assert find("nccl") == (path, "2.23.4", True)


def test_a_library_that_is_too_old_is_passed_over(find, install):
    install("nccl-2.12", "site/nvidia/nccl/lib")
    path = install("nccl", "prefix/lib")
    assert find("nccl")[0] == path


@pytest.mark.parametrize("as_folder", [False, True])
def test_the_setting_comes_first_as_a_file_or_a_folder(find, install, build, as_folder):
    install("rccl", "prefix/lib")
    path = build.path("rccl-2.17")
    assert find("rccl", path.parent if as_folder else path) == (str(path), "2.17.1", False)


@pytest.mark.parametrize(
    ("variant", "reason"),
    [
        ("rccl", "is RCCL, not NCCL"),
        ("nccl-2.12", "lacks ncclGetLastError.*2.14 or later"),
        ("nccl-absent", "No such file"),
    ],
)
def test_a_bad_setting_is_refused_and_never_replaced(find, install, build, variant, reason):
    install("nccl", "prefix/lib")
    with pytest.raises(BackendUnavailableError, match=reason) as caught:
        find("nccl", build.path(variant))
    assert f"ccl-session.library is '{build.path(variant)}'" in str(caught.value)


def discover_unheard_of(backend):
    """Under another name, so that a machine's real library cannot be found."""
    VENDORS[backend] = dataclasses.replace(VENDORS[backend], sonames=("libunheard.so.1",))
    load_library(backend)


@pytest.mark.parametrize(("backend", "advice"), [("nccl", "cuda13"), ("rccl", "rocm")])
def test_no_library_says_what_to_install(backend, advice):
    expected = rf"no usable {backend.upper()}.*ccl-session\[{advice}\].*ccl-session\.library"
    with pytest.raises(BackendUnavailableError, match=expected):
        in_new_process(discover_unheard_of, backend)
