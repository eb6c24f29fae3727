"""A new sublayer: a feed-forward branch with a learned, per-channel activation, x + sin(a x)^2.

Its matmuls use mpitrain's kernels, and its activation plain arrays.

mpitrain train --data corpus.h5 --out runs/periodic --extension examples/sublayer.py --set model.sublayers=periodic
"""

import numpy as np

from mpitrain import extend


@extend.sublayer("periodic")
class Periodic(extend.Sublayer):
    def weights(self):
        width = self.config.width
        inner = width // 2
        return {
            "up": extend.Weight((inner, width), std=width**-0.5),
            "frequency": extend.Weight((inner,), value=1.0),
            "down": extend.Weight((width, inner)),  # zeros, so that adding the branch changes nothing at first
        }

    def forward(self, context, weights, x):
        projected = context.empty(len(x), len(weights["up"]))
        context.kernels.matmul(projected, x, weights["up"].T)
        activated = projected + np.sin(weights["frequency"] * projected) ** 2
        y = context.empty(*x.shape)
        context.kernels.matmul(y, activated, weights["down"].T)
        return y, (x, projected, activated)

    def backward(self, context, weights, gradients, dy, saved):
        x, projected, activated = saved
        matmul = context.kernels.matmul
        matmul(gradients["down"], dy.T, activated, add=True)
        dactivated = context.empty(*activated.shape)
        matmul(dactivated, dy, weights["down"])

        dangle = dactivated * np.sin(2 * weights["frequency"] * projected)
        gradients["frequency"] += (dangle * projected).sum(axis=0)
        dprojected = dactivated + dangle * weights["frequency"]

        matmul(gradients["up"], dprojected.T, x, add=True)
        dx = context.empty(*x.shape)
        matmul(dx, dprojected, weights["up"])
        return dx


if __name__ == "__main__":
    extend.check("periodic")
    print("periodic agrees with finite differences")
