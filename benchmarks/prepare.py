"""Corpus preparation against SentencePiece alone, and the time that a batch takes.

    python benchmarks/prepare.py generate --data DIR --work DIR   # the inputs, and a vocabulary of 32,000
    python benchmarks/prepare.py scale --work DIR                 # prepares each form on 2 ranks
    python benchmarks/prepare.py limits --work DIR                # refuses huge records in 2 GiB of address space
    python benchmarks/prepare.py batches --work DIR
    python benchmarks/prepare.py chat --data DIR --work DIR       # gsm8k/train.jsonl on one core, against Transformers

The data folder holds wmt/train.{en,de}.gz and multi30k/train.{en,de}. It needs pyarrow.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import re
import resource
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from sentencepiece import SentencePieceProcessor
from xopen import xopen

import mpitrain
from mpitrain.comm import world
from mpitrain.data.batches import Batches
from mpitrain.data.corpus import Corpus, read_vocabulary
from mpitrain.data.formats import read_lines
from mpitrain.data.prepare import prepare

LANGUAGES = ("en", "de")
FORMS = ("plain", "parquet", "jsonl.zst")
SHARDS = 2
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def mebibytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def inputs(work, pairs, form):
    if form == "plain":
        return {"source": work / f"{pairs}.en", "target": work / f"{pairs}.de"}
    return {"pairs": work / f"{pairs}-*.{form}", "columns": "en,de"}


def generate(args):
    """Repeats the real pairs, with a word of another sentence added to each side at each repeat."""
    args.work.mkdir(parents=True, exist_ok=True)
    sides = [
        [line for corpus in args.corpora for line in read_lines(args.data / corpus / f"train.{language}*")]
        for language in LANGUAGES
    ]
    chance = random.Random(1)
    for pairs in args.pairs:
        endings = [[" " + line.rpartition(" ")[2] for line in chance.sample(side, 9973)] for side in sides]
        varied = [
            map(str.__add__, itertools.cycle(side), itertools.cycle(words))
            for side, words in zip(sides, endings, strict=True)
        ]
        write_forms(args.work, pairs, varied)
    if not (args.work / "vocabulary.model").exists():
        _, peak = launch(args.work, min(args.pairs), "plain", "learn")
        print(f"peak memory with vocabulary training: {peak:.0f} MiB")


def write_forms(work, pairs, sides):
    import pyarrow
    from pyarrow import parquet

    schema = pyarrow.schema([(language, pyarrow.string()) for language in LANGUAGES])
    quoted = json.JSONEncoder(ensure_ascii=False).encode
    with contextlib.ExitStack() as stack:
        plain = [stack.enter_context(xopen(work / f"{pairs}.{language}", "w")) for language in LANGUAGES]
        for shard in range(SHARDS):
            columns = [list(itertools.islice(side, pairs // SHARDS)) for side in sides]
            for file, lines in zip(plain, columns, strict=True):
                file.writelines(f"{line}\n" for line in lines)
            parquet.write_table(pyarrow.table(columns, schema=schema), work / f"{pairs}-{shard}.parquet")
            with xopen(work / f"{pairs}-{shard}.jsonl.zst", "w", threads=0, compresslevel=1) as file:
                file.writelines(
                    f'{{"en": {quoted(en)}, "de": {quoted(de)}}}\n' for en, de in zip(*columns, strict=True)
                )


def launch(work, pairs, form, task):
    """Seconds, start-up included, and the largest rank's peak resident memory, which bounds its private part."""
    (work / f"{pairs}.h5").unlink(missing_ok=True)
    flags = ["--work", str(work), "--pairs", str(pairs), "--forms", form]
    began = time.perf_counter()
    peak = subprocess.run(
        ["mpiexec", "-n", "2", sys.executable, __file__, task, *flags], check=True, stdout=subprocess.PIPE
    ).stdout
    return time.perf_counter() - began, float(peak)


def rank(args):
    comm = world()
    [pairs], [form] = args.pairs, args.forms
    saved = args.work / "vocabulary.model"
    vocabulary = {"vocab_size": 32000} if args.task == "learn" else {"vocab": read_vocabulary(saved)}
    out = prepare(comm, args.work / f"{pairs}.h5", **inputs(args.work, pairs, form), **vocabulary)
    peak = comm.all_reduce_object(mebibytes("VmHWM"), max)
    if comm.rank == 0:
        saved.write_bytes(Corpus(out).vocabulary.model)
        print(peak)


def sentencepiece_alone(work, pairs):
    """Only the calls that encode are timed, in their quickest form: no start-up, reading or writing."""
    pieces = SentencePieceProcessor(model_file=str(work / "vocabulary.model"))
    encode = getattr(pieces, "encode_as_numpy", pieces.encode)
    seconds = 0.0
    for language in LANGUAGES:
        with open(work / f"{pairs}.{language}", encoding="utf-8", newline="\n") as file:
            while lines := [line[:-1] for line in itertools.islice(file, 10_000)]:
                began = time.perf_counter()
                encode(lines, num_threads=2)
                seconds += time.perf_counter() - began
    return seconds


def scale(args):
    for pairs, _ in itertools.product(args.pairs, range(args.runs)):
        theirs = sentencepiece_alone(args.work, pairs)
        for form in args.forms:
            ours, peak = launch(args.work, pairs, form, "encode")
            print(
                f"{pairs:,} pairs, {form}: prepare {ours:.1f} s, peak {peak:.0f} MiB; SentencePiece {theirs:.1f} s; "
                f"ratio {ours / theirs:.2f}; digest {Corpus(args.work / f'{pairs}.h5').digest[:8]}",
                flush=True,
            )


def chat(args):
    """Both sides load the tokenizer and read the file. The peer makes no mask, checks nothing and writes nothing."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    from training import seconds_of, summary
    from transformers import AutoTokenizer

    path, out = args.data / "gsm8k/train.jsonl", args.work / "chat.h5"

    def ours():
        out.unlink(missing_ok=True)
        mpitrain.prepare(out, chat=path, vocab=CHAT_MODEL)

    def theirs():
        chats = [
            [{"role": "user", "content": record["question"]}, {"role": "assistant", "content": record["answer"]}]
            for record in map(json.loads, path.read_bytes().splitlines())
        ]
        AutoTokenizer.from_pretrained(CHAT_MODEL).apply_chat_template(chats)

    _, *rounds = [(seconds_of(ours), seconds_of(theirs)) for _ in range(1 + args.runs)]
    ratios = summary(own / peer for own, peer in rounds)
    print(f"prepare takes {summary(own for own, _ in rounds)} s, {ratios} times Transformers' time")


def huge_records(work):
    """Each holds one record of 3 GB, compressed; in Parquet, which cannot hold that, of 300 MB."""
    import pyarrow
    from pyarrow import parquet

    openings = {
        "jsonl": ('{"text": "', "x"),
        "json": ('[{"text": "', "x"),
        "deep.json": ("", "["),
        "wide.json": ("[[", "[],"),
        "csv": ('text\n"', "x" * 99 + "\n"),
        "tmx": ("<tmx><body><tu><tuv><seg>", "x"),
    }
    for suffix, (opening, filling) in openings.items():
        frames = []
        for text in (opening, filling * (10**7 // len(filling))):
            with xopen(work / "frame.zst", "w", threads=0) as file:
                file.write(text)
            frames.append((work / "frame.zst").read_bytes())
        (path := work / f"huge.{suffix}.zst").write_bytes(frames[0] + frames[1] * 300)
        yield path
    parquet.write_table(pyarrow.table({"text": ["a"] * 99 + ["x" * 3 * 10**8]}), work / "huge.parquet")
    yield work / "huge.parquet"


def limits(args):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))

    for path in huge_records(args.work):
        command = [sys.executable, "-m", "mpitrain", "prepare", "--out", args.work / "huge.h5", "--text", path]
        began = time.perf_counter()
        done = subprocess.run(command, preexec_fn=cap, capture_output=True, text=True, check=False)
        print(f"{time.perf_counter() - began:.1f} s, status {done.returncode}: {done.stderr.strip()}", flush=True)


def batches(args):
    before = mebibytes("VmRSS")
    began = time.perf_counter()
    source = Batches([Corpus(args.work / f"{max(args.pairs)}.h5")], [1], seed=1, context=0)
    opened = time.perf_counter() - began
    position = source.first
    seconds = []
    for _ in range(2000):
        began = time.perf_counter()
        _, position = source.take(position, 4096)
        seconds.append(time.perf_counter() - began)
    print(
        f"opened in {1e3 * opened:.0f} ms; {1e3 * median(seconds):.2f} ms for 4,096 tokens; "
        f"{mebibytes('VmRSS') - before:.0f} MiB more resident after {len(seconds):,} batches"
    )


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (generate, scale, chat, limits, batches)} | {"learn": rank, "encode": rank}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--corpora", nargs="+", default=["wmt", "multi30k"])
    parser.add_argument("--pairs", type=int, nargs="+", default=[450_000, 4_500_000])
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS)
    parser.add_argument("--runs", type=int, default=1)
    arguments = parser.parse_args()
    tasks[arguments.task](arguments)
