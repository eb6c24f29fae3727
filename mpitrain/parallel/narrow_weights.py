"""Weights that were published in bfloat16 stay so unless they are trained: the same results, from half the memory."""

import numpy as np

from mpitrain.parallel.data_parallel import ParameterBuffers
from mpitrain.parallel.loading import Reader, read_owned


def load_narrow(buffers: ParameterBuffers, read: Reader) -> bool:
    """Collective. Gives up at the first value that bfloat16 cannot hold, which all replicas meet together.

    The values decide, and not a file's type: merging an adapter or averaging checkpoints may have changed them.
    """
    import ml_dtypes

    buffers.hold_read_only_as(ml_dtypes.bfloat16)
    world = buffers.mesh.world
    for replicas, shards in buffers.by_holders(buffers.untrained_shards):
        fits = np.ones(1, np.int32)
        with world.together(), world.working("loading the weights"):
            for shard, span, values in read_owned(replicas, shards, [read], np.dtype(np.float32)):
                bits = values[0].view(np.uint32)
                if np.bitwise_or.reduce(bits) & 0xFFFF:
                    fits[0] = 0
                    break
                # Nothing is left to round, and a shift is several times as fast as a conversion.
                np.right_shift(bits, 16, out=shard.weights[shard.local(span)].view(np.uint16), casting="unsafe")
        world.all_reduce(fits, "min")
        if not fits[0]:
            buffers.hold_read_only_as(buffers.kernels.dtype)
            return False
    return True
