import pytest
import torch

from support.fuzzer.sharding import use_eight_devices

use_eight_devices()


@pytest.fixture(autouse=True)
def on_xla(configure):
    # An accelerator would draw other numbers than eager, and round its convolutions.
    configure(backend="xla", draws="eager")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
