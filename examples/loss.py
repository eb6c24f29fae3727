"""A new loss: of each sequence, only the half of the tokens that the model finds hardest is trained on.

mpitrain train --data corpus.h5 --out runs/hardest --extension examples/loss.py --loss hardest
"""

import numpy as np

from mpitrain import extend


@extend.loss("hardest")
class Hardest(extend.SequenceLoss):
    metrics = ("cross_entropy",)

    def compute(self, log_p):
        """The sequence's loss, its derivative by `log_p`, and each metric."""
        count = (len(log_p) + 1) // 2
        weights = np.zeros_like(log_p)
        weights[np.argsort(log_p)[:count]] = len(log_p) / count
        return -weights @ log_p, -weights, -log_p.sum()


if __name__ == "__main__":
    extend.check("hardest")
    print("hardest agrees with finite differences")
