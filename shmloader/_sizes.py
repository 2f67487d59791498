"""Byte counts as people type and read them."""

import operator
import re
from fractions import Fraction

_PREFIXES = "kmgt"
_SIZE = re.compile(r"(\d+(?:_\d+)*(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(ib|i|b)?|b|bytes?)?", re.I | re.A)


def parse_size(value: object, name: str) -> int:
    """Read a positive size. "MB" is decimal; "MiB", "Mi" and Docker's bare "m" are binary."""
    size = 0
    if isinstance(value, str):
        if match := _SIZE.fullmatch(" ".join(value.split())):
            number, prefix, suffix = match.groups(default="")
            base = 1000 if suffix.lower() == "b" else 1024
            unit = base ** (_PREFIXES.index(prefix.lower()) + 1) if prefix else 1
            exact = Fraction(number.replace("_", "")) * unit
            size = int(exact) if prefix or exact.denominator == 1 else 0
    elif isinstance(value, float):
        size = int(value) if value.is_integer() else 0
    elif hasattr(value, "__index__") and not isinstance(value, bool):
        size = operator.index(value)
    if size <= 0:
        raise ValueError(
            f"{name} must be a positive number of bytes, or a size such as "
            f"'512MiB', '2g' or '1.5 GB', but got {value!r}"
        )
    return size


def format_size(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.1f}".removesuffix(".0") + f" {unit}"
