"""Adds users' loss terms to the head's loss and to the gradient of its logits.

A term depends on a token's logits only through two numbers, which every tensor rank knows: their log-sum-exp and the
label's log-probability. So it needs no collective, and holds in every layout.
"""

from __future__ import annotations

from typing import Annotated

import numpy as np

from mpitrain.kernels import NO_LABEL, Accum, Float
from mpitrain.model import extensions
from mpitrain.model.spec import ModelSpec
from mpitrain.model.workspace import Workspace


class LossTerms:
    def __init__(self, spec: ModelSpec) -> None:
        self.vocab_size = spec.config.vocab_size
        self.terms = [extensions.LOSS_TERMS.find(name) for name in spec.train.loss_terms]

    def add(
        self,
        work: Workspace,
        dlogits: Annotated[Float, "chunk_rows vocab/(tp*tiles)"],
        lse: Annotated[Accum, "rows"],
        rows: slice,
        first_token: int,
        loss_scale: Annotated[Accum, "1"],
        to_loss: bool,
    ) -> None:
        """`dlogits` holds the cross-entropy's gradient for these rows, and the vocabulary from `first_token` on."""
        assert work.training is not None
        smoothing = work.training.config.label_smoothing
        download = work.kernels.download
        labels = download(work.batch.labels[rows])
        losses = download(work.batch.losses[rows]).astype(np.float64)
        log_z = download(lse[rows]).astype(np.float64)
        labelled = np.flatnonzero(labels != NO_LABEL)
        value, dlog_z, dlog_p = np.zeros((3, len(labels)))
        for term in self.terms if len(labelled) else ():
            results = term(log_z[labelled], -losses[labelled, 1])
            for total, result in zip((value, dlog_z, dlog_p), results, strict=True):
                total[labelled] += result
        if to_loss:
            losses[:, 0] += value
            work.kernels.upload(work.batch.losses[rows], losses)

        # The terms' gradient is (dlog_z - dlog_p) * softmax + dlog_p * one_hot, and the softmax is read off
        #     dlogits = scale * (softmax - (1 - smoothing) * one_hot - smoothing / vocab_size).
        def put(values: np.ndarray) -> Accum:
            return work.scratch.put(values, work.kernels.sum_dtype)

        scale = float(download(loss_scale)[0])
        dsoftmax = dlog_z - dlog_p
        dlogits *= put(1 + dsoftmax[:, None])
        dlogits += put(scale * dsoftmax[:, None] * smoothing / self.vocab_size)
        at_label = scale * (dsoftmax * (1 - smoothing) + dlog_p)
        held = np.flatnonzero((first_token <= labels) & (labels < first_token + dlogits.shape[1]))
        dlogits[work.scratch.put(held), work.scratch.put(labels[held] - first_token)] += put(at_label[held])
