"""Chooses which of the two writers exports a program."""

import logging

from torch.export import ExportedProgram

from _lazuli.export.exported import Exported
from _lazuli.export.fixed import export_fixed
from _lazuli.export.source import Source
from _lazuli.export.symbolic.program import dynamic_sizes, export_symbolic


def export(program: ExportedProgram) -> Exported:
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"expected the result of torch.export.export, not a {type(program)}")
    source = Source(program)
    if dynamic_sizes(source):
        return export_symbolic(source)
    try:
        return export_fixed(source)
    except ValueError as error:
        cause = str(error)
    exported = export_symbolic(source)
    logging.getLogger("lazuli").warning(
        "lazuli: this program of fixed sizes is exported by the symbolic writer, and not through "
        "Lazuli's IR, which reports: %s",
        cause,
    )
    return exported
