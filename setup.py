"""What pyproject.toml cannot say: the cffi modules, and one wheel for Python 3.11 and up."""

from setuptools import setup

setup(
    cffi_modules=["native/build_ffi.py:core_builder", "native/build_ffi.py:elf_builder"],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
