"""Installed as `lazuli_runtime.py`, it loads the folder `_lazuli_runtime` under that name.

torch-lazuli has a folder of this name, which Python prefers to a file. So the two distributions
share no file, either can be removed, and Lazuli always gets the runtime that it was built with.
"""

import importlib.util
import os
import runpy
import sys

_start = os.path.join(os.path.dirname(__file__), "_lazuli_runtime", "__init__.py")
_spec = importlib.util.spec_from_file_location("lazuli_runtime", _start)
assert _spec is not None and _spec.loader is not None
sys.modules[_spec.name] = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[_spec.name])
if __name__ == "__main__":
    runpy.run_module(_spec.name, run_name="__main__")
