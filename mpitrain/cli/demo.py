import argparse
from pathlib import Path

SPLITS = {"train": 20_000, "valid": 200, "test": 300}
SETTINGS = {
    "model.encoder_layers": 2,
    "model.decoder_layers": 2,
    "model.width": 64,
    "model.ffn_width": 192,
    "train.steps": 900,
    "train.batch_tokens": 1024,
    "train.lr": 0.006,
    "train.warmup": 100,
    "train.decay": "cosine",
    "train.dropout": 0.0,
    "train.eval_every": 300,
    "train.save_every": 300,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("mpitrain-demo"), metavar="DIR", help="default %(default)s")


def write_sentences(folder: Path) -> list[tuple[str, str]]:
    """Returns the test pairs. No pair occurs twice, so training never sees them."""
    from mpitrain.data.synthetic import generate
    from mpitrain.errors import InputError
    from mpitrain.system.files import write_whole

    pairs = generate(sum(SPLITS.values()), seed=1)
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in SPLITS.items():
        part, pairs = pairs[:count], pairs[count:]
        for language, lines in zip(("en", "de"), zip(*part, strict=True), strict=True):
            path, text = (
                folder / f"synthetic-{split}.{language}",
                "".join(line + "\n" for line in lines).encode(),
            )
            if path.exists() and path.read_bytes() != text:
                raise InputError(f"the demo would overwrite {path}; choose another --out")
            write_whole(path, text)
    return part


def run(args: argparse.Namespace) -> None:
    from mpitrain import api
    from mpitrain.comm import gpus, world
    from mpitrain.console import Console
    from mpitrain.decode.scores import Metric

    gpus.open_before_mpi()
    comm, folder = world(), args.out
    console = Console(comm.rank == 0)
    console.say("This corpus is synthetic: English and German sentences from a small grammar.")
    sources, references = zip(*comm.ask_root(lambda: write_sentences(folder)), strict=True)
    corpus = api.prepare(
        folder / "synthetic.h5",
        source=folder / "synthetic-train.en",
        target=folder / "synthetic-train.de",
        valid_source=folder / "synthetic-valid.en",
        valid_target=folder / "synthetic-valid.de",
        vocab_size=700,
        vocab_type="bpe",
    )
    translations = api.load(api.train(data=corpus, out=folder / "run", settings=SETTINGS)).translate(sources)
    result = Metric(len(sources), [references], None, console).score(translations)
    if comm.rank == 0:
        for source, translation in zip(sources[:5], translations, strict=False):
            print(f"  {source}\n→ {translation}")
        print(f"BLEU {result['bleu']:.1f} on {len(sources)} unseen synthetic sentences ({result['signature']})")
