"""The settings of torch under which a round's result repeats."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def own_torch_settings() -> Iterator[None]:
    """Gradients on, full precision and one thread an operation, whatever the caller had set.

    A product that torch splits over threads rounds differently for each number of them.
    """
    # Once glibc has seen so large a block freed, it reuses memory instead of asking the kernel
    # for fresh pages, which made some steps three times as slow.
    torch.empty(31 << 20, dtype=torch.uint8)
    backends: Any = torch.backends
    products = [backends.mkldnn.matmul, backends.cuda.matmul]
    products += [backends.cudnn.conv, backends.cudnn.rnn] if torch.cuda.is_available() else []
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        for product in products:
            stack.callback(setattr, product, "fp32_precision", product.fp32_precision)
            product.fp32_precision = "ieee"
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "There is a performance drop")  # Says vmap, on each step.
        yield
