"""Programs on which lazy devices and compilers are known to depart from eager."""

import pytest

import lazuli
from support import parity_cases
from support.compare import cases, check_compiled, check_on_device


@pytest.mark.parametrize("backend", ["cpu", "aten", "interpreter"])
@cases(parity_cases, "case_")
def test_on_the_device(case, backend, configure):
    configure(backend=backend)
    check_on_device(lambda device: case(device, lazuli.sync), tolerance=1e-6)


@cases(parity_cases, "compiled_")
def test_compiled(case):
    check_compiled(case, tolerance=1e-6)
