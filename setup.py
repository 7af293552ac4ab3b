"""What pyproject.toml cannot say: the cffi module, and that one wheel suits Python 3.11 and up."""

from setuptools import setup

setup(
    cffi_modules=["native/build_ffi.py:builder"],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
