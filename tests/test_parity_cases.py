"""Programs on which lazy devices and compilers are known to depart from eager."""

import pytest

import lazuli
from support import parity_cases
from support.compare import check_compiled, check_on_device


def cases(prefix):
    names = [name for name in vars(parity_cases) if name.startswith(prefix)]
    return pytest.mark.parametrize("case", [getattr(parity_cases, n) for n in names], ids=names)


@pytest.mark.parametrize("backend", ["cpu", "aten", "interpreter"])
@cases("case_")
def test_on_the_device(case, backend, configure):
    configure(backend=backend)
    check_on_device(lambda device: case(device, lazuli.sync), tolerance=1e-6)


@cases("compiled_")
def test_compiled(case):
    check_compiled(case, tolerance=1e-6)
