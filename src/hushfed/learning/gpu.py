"""Finds the GPU, and puts its failures in words."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from hushfed.errors import DataError, InputError, RunError


def current_gpu() -> torch.device:
    """With its number, since each thread has a current one of its own."""
    if not torch.cuda.is_available():
        raise InputError(
            'run.device = "cuda", and PyTorch finds no CUDA device here. '
            'Install a CUDA build of torch, or set run.device = "cpu".'
        )
    return torch.device("cuda", torch.cuda.current_device())


@contextmanager
def gpu_failures() -> Iterator[None]:
    """A GPU reports a bad index later, from whichever call comes next."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise RunError(
            "The GPU ran out of memory. Free some, lower run.threads or training.batch_size, or "
            'set run.engine = "loop". Then go on with --resume.'
        ) from error
    except Exception as error:
        if _has_met_a_bad_index():
            raise DataError(
                "The GPU met an index out of range: some row has one that the model's embedding "
                "has no entry for, or a target past its classes. Mend that row or widen the model. "
                "CUDA stays unusable until Python is restarted."
            ) from error
        raise


def _has_met_a_bad_index() -> bool:
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError as error:
        return "device-side assert" in str(error)
    return False
