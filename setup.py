"""Builds the optional kernels. Without a compiler or x86-64 that fails, and pip goes on."""

from pathlib import Path

from setuptools import Extension, setup

FOLDER = "src/hushfed/kernels"
FLAGS = ["-O3", "-g0", "-mfma", "-ffp-contract=fast", "-fno-math-errno", "-D_GNU_SOURCE"]

setup(
    ext_modules=[
        Extension(
            f"hushfed.kernels.{name}",
            sources=[f"{FOLDER}/{name}.c"],
            depends=[str(header) for header in Path(FOLDER).glob("*.h")],
            extra_compile_args=[*FLAGS, flag],
            optional=True,
        )
        for instructions, flag in (("avx2", "-mavx2"), ("avx512", "-mavx512f"))
        for name in (instructions, f"operators_{instructions}")
    ],
    options={"build_ext": {"parallel": 2}},
)
