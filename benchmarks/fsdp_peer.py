"""A preset under PyTorch's DDP and FSDP over Gloo, for `hosts.py` to race against. Start it with Open MPI's mpiexec.

The model and its batches are those of `torch_peer.py`. Rank 0 prints a JSON line of target tokens a second.
"""

import argparse
import json
import os
import time
from pathlib import Path

import torch
from sentencepiece import SentencePieceProcessor
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch_peer import PADDING, SIZES, Residual, Translator, choose_batches
from tuning import restart_with_tcmalloc

KINDS = ("DDP", "FSDP, weights kept", "FSDP")


def parallel(model, kind):
    if kind == "DDP":
        return nn.parallel.DistributedDataParallel(model, forward_sync_buffers=False, gradient_as_bucket_view=True)
    mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
    for module in (*(each for each in model.modules() if isinstance(each, Residual)), model):
        fully_shard(module, mesh=mesh, reshard_after_forward=kind == "FSDP" and module is not model)
    return model


def tokens_per_second(model, batches, warmup):
    weights = list(model.parameters())
    adam = torch.optim.AdamW(weights, lr=5e-4, betas=(0.9, 0.98), eps=1e-9, weight_decay=0, fused=True)

    def train(batches):
        distributed.barrier()
        began = time.perf_counter()
        for batch in batches:
            adam.zero_grad()
            model(*batch).backward()
            nn.utils.clip_grad_norm_(weights, 1.0)
            adam.step()
        return time.perf_counter() - began

    train(batches[:warmup])
    seconds = train(batches)
    tokens = sum((labels != PADDING).sum() for *_, labels in batches)
    distributed.all_reduce(tokens)
    return int(tokens) / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SIZES, required=True)
    for name in "--source", "--target", "--vocab":
        parser.add_argument(name, type=Path, required=True)
    for name in "--batch-tokens", "--steps", "--warmup":
        parser.add_argument(name, type=int, required=True)
    args = parser.parse_args()
    rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
    ranks = int(os.environ["OMPI_COMM_WORLD_SIZE"])
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", rank=rank, world_size=ranks)
    pieces = SentencePieceProcessor(model_file=str(args.vocab))
    batches = list(choose_batches(args, pieces, rank, ranks))
    speeds = {}
    for kind in KINDS:
        torch.manual_seed(0)
        model = parallel(Translator(pieces.vocab_size(), *SIZES[args.model]), kind)
        speeds[kind] = tokens_per_second(model, batches, args.warmup)
    if rank == 0:
        print(json.dumps(speeds), flush=True)
    distributed.barrier()
    os._exit(0)  # closing Gloo can hang


if __name__ == "__main__":
    restart_with_tcmalloc()
    main()
