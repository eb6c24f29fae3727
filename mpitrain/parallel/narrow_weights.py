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
                if (values.view(np.uint32) << 16).any():
                    fits[0] = 0
                    break
                shard.weights[shard.local(span)] = values[0]
        world.all_reduce(fits, "min")
        if not fits[0]:
            buffers.hold_read_only_as(buffers.kernels.dtype)
            return False
    return True
