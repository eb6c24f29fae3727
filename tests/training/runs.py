"""Small runs that take any of `mpitrain.train`'s keywords."""

import mpitrain
from tests import tiny

SMALL = {"model.encoder_layers": 1, "model.decoder_layers": 1, "model.heads": 4, "layout.threads": 1}


def settings(family="translator", **train):
    changes = tiny.settings(family, **{"eval_sentences": 0} | train) | SMALL
    if family != "translator":
        changes["model.encoder_layers"] = 0
    return {key: value for key, value in changes.items() if value is not None}


def train(comm, data, out, callbacks=(), more=None, family="translator", **changes):
    """`changes` are `[train]` settings, of which None leaves one out. `more` holds any others, by their keys."""
    return mpitrain.train(
        comm=comm, data=data, out=out, callbacks=callbacks, settings=settings(family, **changes) | (more or {})
    )


def scalars_in(folder):
    """TensorBoard's values by their tags."""
    from tensorboardX.proto.event_pb2 import Event

    data, found = next(folder.iterdir()).read_bytes(), {}
    while data:  # A record is its length, a checksum, the event and another checksum.
        length = int.from_bytes(data[:8], "little")
        for value in Event.FromString(data[12 : 12 + length]).summary.value:
            found.setdefault(value.tag, []).append(value.simple_value)
        data = data[16 + length :]
    return found
