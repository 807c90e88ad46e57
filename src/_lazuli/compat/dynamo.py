"""`torch_xla._dynamo.dynamo_backend2`. Both of PyTorch/XLA's backends are Lazuli's one."""

from _lazuli.backend import compile_graph as dynamo_backend

__all__ = ["dynamo_backend"]
