"""Builds the compiled core. All else about the package is in pyproject.toml."""

import os
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

import Cython
import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

# Integers wrap as NumPy's do. Without fused multiply-add, all processors round alike.
FLAGS = ["-O3", "-g0", "-fwrapv", "-ffp-contract=off", "-fno-trapping-math"]


def require_compiler() -> None:
    compiler = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC"))[0]
    if shutil.which(compiler) is None:
        sys.exit(
            f'ccl-session needs a C compiler, and "{compiler}" was not found: '
            "install gcc or clang, or set CC"
        )


def extension(source: Path) -> Extension:
    return Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        include_dirs=[numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")],
        extra_compile_args=FLAGS,
    )


require_compiler()
setup(
    ext_modules=cythonize(
        [extension(source) for source in sorted(Path("ccl_session").rglob("*.pyx"))],
        # The generated C fits only the versions that made it.
        build_dir=f"build/cython-{Cython.__version__}-numpy-{numpy.__version__}",
        compiler_directives={"language_level": 3, "cdivision": True, "auto_pickle": False},
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
