"""What pyproject.toml can't say: the optional C accelerator, and conf/ shipped inside the package."""

import sys
import sysconfig

from setuptools import Extension, find_packages, setup

limited_api = not sysconfig.get_config_var("Py_GIL_DISABLED")  # Free-threaded Python has none.

setup(
    packages=[*find_packages(include=["megasamplers*"]), "megasamplers.conf", "hydra_plugins"],
    package_dir={"megasamplers.conf": "conf"},
    package_data={"megasamplers": ["py.typed"], "megasamplers.conf": ["*.yaml", "*/*.yaml"]},
    include_package_data=False,
    ext_modules=[
        Extension(
            "megasamplers.kernels._native",
            ["megasamplers/kernels/_native.c"],
            extra_compile_args=[] if sys.platform == "win32" else ["-O3"],
            py_limited_api=limited_api,
            optional=True,  # Without a compiler the Python twin gives the same output.
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp310"}} if limited_api else {},
)
