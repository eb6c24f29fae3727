from typing import Any

from mpitrain.cost.fitting import fit_to_memory


def choose_micro_batches(*arguments: Any) -> int:
    return fit_to_memory(*arguments).micro_batches
