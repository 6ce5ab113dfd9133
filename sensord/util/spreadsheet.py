"""Escaping of CSV cells against spreadsheet formula injection."""

import re

# A name such as "-0RWZT.wav" is not a formula, and is not escaped.
FORMULA_PATTERN = re.compile(r"'*(?:[=+@\t\r]|-(?![\w.-]*$))")


def escape_formula(cell: str) -> str:
    """Prefix `cell` with a single quote if a spreadsheet could evaluate it as a formula."""
    return f"'{cell}" if FORMULA_PATTERN.match(cell) else cell


def strip_formula_escape(cell: str) -> str:
    """Invert `escape_formula`."""
    return cell[1:] if cell.startswith("'") and FORMULA_PATTERN.match(cell) else cell
