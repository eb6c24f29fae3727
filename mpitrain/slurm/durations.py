"""Lengths of time, as Slurm writes them."""

import re


def slurm_seconds(text: str) -> int | None:
    """Reads M, M:S, H:M:S, D-H, D-H:M and D-H:M:S; None for anything else, such as UNLIMITED."""
    found = re.fullmatch(r"(?:([0-9]{1,12})-)?([0-9]{1,12}(?::[0-9]{1,12}){0,2})", text)
    if not found:
        return None
    days = found[1]
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
