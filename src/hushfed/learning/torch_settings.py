"""The settings of torch under which a round's result repeats."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from hushfed.learning.gpu import gpu_failures
from hushfed.learning.inputs import CPU


@contextmanager
def own_torch_settings() -> Iterator[None]:
    """Gradients on, full precision and one thread an operation, whatever the caller had set.

    A product that torch splits over threads rounds differently for each number of them.
    """
    # Once glibc has seen so large a block freed, it reuses memory instead of asking the kernel
    # for fresh pages, which made some steps three times as slow.
    torch.empty(31 << 20, dtype=torch.uint8, device=CPU)
    with gpu_failures(), ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        for owner, name, value in _flags():
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        if torch.get_default_device() != CPU:  # Only then: it slows every call.
            stack.enter_context(CPU)
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "There is a performance drop")  # Says vmap, on each step.
        warnings.filterwarnings("ignore", "RNN module weights are not part")  # cuDNN, of a copy.
        yield


def _flags() -> Iterator[tuple[object, str, object]]:
    backends: Any = torch.backends
    products = [backends.mkldnn.matmul, backends.cuda.matmul]
    if torch.cuda.is_available():
        products += [backends.cudnn.conv, backends.cudnn.rnn]
        yield backends.cudnn, "deterministic", True
        yield backends.cudnn, "benchmark", False
    for product in products:  # In TF32 a sum could be further from the clip than its margin.
        yield product, "fp32_precision", "ieee"
