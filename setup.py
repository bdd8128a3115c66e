"""Builds the optional kernels. Without a compiler or x86-64 that fails, and pip goes on."""

from setuptools import Extension, setup

FOLDER = "src/hushfed/kernels"
FLAGS = ["-O3", "-g0", "-mfma", "-ffp-contract=fast", "-fno-math-errno", "-D_GNU_SOURCE"]
HEADERS = ("products", "losses", "training", "shuffling", "block", "clients", "factors")

setup(
    ext_modules=[
        Extension(
            f"hushfed.kernels.{name}",
            sources=[f"{FOLDER}/{name}.c"],
            depends=[f"{FOLDER}/{header}.h" for header in HEADERS],
            extra_compile_args=[*FLAGS, flag],
            optional=True,
        )
        for name, flag in (("avx2", "-mavx2"), ("avx512", "-mavx512f"))
    ],
    options={"build_ext": {"parallel": 2}},
)
