"""PaLM's z-loss, which keeps the logits' log-sum-exp near 0.

mpitrain train --data corpus.h5 --out runs/z --extension examples/z_loss.py --set train.loss_terms=z_loss
"""

from mpitrain import extend

WEIGHT = 1e-4


@extend.loss_term("z_loss")
def z_loss(log_z, log_p):
    """Each token's term, and its derivatives by `log_z` and by `log_p`."""
    return WEIGHT * log_z**2, 2 * WEIGHT * log_z, 0.0


if __name__ == "__main__":
    extend.check("z_loss")
    print("z_loss agrees with finite differences")
