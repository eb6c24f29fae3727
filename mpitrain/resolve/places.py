"""Where a run is in each corpus. Corpora may come and go, and each goes on from where it was left."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mpitrain.config import Config
from mpitrain.data.batches import Place
from mpitrain.data.corpus import Corpus
from mpitrain.weights.checkpoint import Checkpoint
from mpitrain.weights.saved import SavedModel
from mpitrain.weights.tuned import Tuned

Places = dict[str, Place]
"""By `keys_of` the corpora, with those that have been dropped."""


def keys_of(digests: Sequence[str]) -> list[str]:
    """A corpus that is named twice has two places."""
    return [f"{digest}/{digests[:number].count(digest)}" for number, digest in enumerate(digests)]


def stored_places(progress: Mapping[str, Any], config: Config) -> Places:
    places = {key: Place(*place) for key, place in progress.get("places", {}).items()}
    for number, key in enumerate(keys_of(progress["corpora"])):
        place = places.get(key, Place(order=number, window=config.data.window))
        places[key] = place._replace(position=progress["position"][number])
    return places


def inherited_places(origin: SavedModel | None, seed: int) -> Places:
    """Those of the run that --init names, whose first batches would otherwise come again. Epochs count from there."""
    trained = origin.trained if isinstance(origin, Tuned) else origin
    if not isinstance(trained, Checkpoint) or trained.config.train.seed != seed:
        return {}
    places = stored_places(trained.progress, trained.config)
    return {key: place._replace(began=place.position) for key, place in places.items()}


def continued(places: Places, corpora: Sequence[Corpus], window: int) -> Places:
    """With a place for each of these corpora."""
    places = dict(places)
    for number, key in enumerate(keys_of([corpus.digest for corpus in corpora])):
        place = places.get(key, Place(order=number))
        epoch, cursor = place.position
        if corpora[number].traits.is_stream and place.window != window and cursor:
            # A cursor counts sequences, so it means nothing at another length. The rest of that epoch is given up.
            following = [epoch + 1, 0]
            began = following if place.began == place.position else [place.began[0], 0]
            place = place._replace(position=following, began=began)
        places[key] = place._replace(window=window)
    return places
