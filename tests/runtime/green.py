"""The two ways in which PyTorch confines work to some of a GPU's SMs."""

from contextlib import contextmanager

import pytest
import torch
from torch.cuda import green_contexts

_kept = []  # PyTorch's allocator remembers a context's streams


@contextmanager
def green_context(through, sms):
    if not green_contexts.SUPPORTED:
        pytest.skip("this PyTorch has no green contexts")
    torch.cuda.synchronize()
    green = green_contexts.GreenContext.create(num_sms=sms, device_id=0)
    _kept.append(green)
    if through == "stream":
        with torch.cuda.stream(green.Stream()):
            yield
            torch.cuda.current_stream().synchronize()
        return
    green.set_context()
    try:
        yield
        torch.cuda.current_stream().synchronize()
    finally:
        green.pop_context()
