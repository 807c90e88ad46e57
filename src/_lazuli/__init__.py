"""What the device and the torch.compile backend share. It is private, and registers no device."""

# The extension links to PyTorch's libraries, and must find its OpenMP runtime already loaded.
import torch  # noqa: F401

from _lazuli import versions  # noqa: F401

# isort: split
from _lazuli import _C
from _lazuli.observe import listener, places
from _lazuli.quantization import convolution, operator  # noqa: F401
from _lazuli.settings import read_environment
from _lazuli.xla import pjrt, spmd

_C.set_folders(places.HIDDEN, places.LIBRARIES)
read_environment()
listener.start()
_C.set_pjrt(pjrt, spmd)
