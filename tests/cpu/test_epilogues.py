"""Epilogues, on a tile's registers and on long rows, at every edge of a tile."""

import pytest
import torch

from support.compare import WIDTHS, check_on_device

EPILOGUES = {
    "none": lambda y, old: y,
    "by column": lambda y, old: (y + old[0]).clamp(0, 6),
    "by row": lambda y, old: y * old[:, :1],
    "over its operand": lambda y, old: old.add_(y),
    "two results": lambda y, old: (y + 1, y > old),
    "narrowed": lambda y, old: (y / 4).round().half(),
    "into a window": lambda y, old: torch.nn.functional.pad(y, (3, 2, 1, 0)),
    "long": lambda y, old: old.mul_(0.5).add_(y.sigmoid()),
}


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("name", EPILOGUES)
def test_every_number_of_rows_and_columns(configure, bits, name):
    configure(vector_bits=bits)

    def program(device):
        def whole_numbers(*shape):
            return torch.randint(-3, 4, shape).float().to(device)

        sizes = [(rows, 5, 80) for rows in (*range(1, 15), 49, 50, 605)]
        sizes += [(13, depth, columns) for depth in (2, 4, 7) for columns in (16, 24, 43, 600)]
        return [
            EPILOGUES[name](whole_numbers(m, k) @ whole_numbers(k, n), whole_numbers(m, n))
            for m, k, n in sizes
        ]

    check_on_device(program, 1e-6)
