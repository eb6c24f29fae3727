import argparse
from typing import Any

from mpitrain.cli.options import Once


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Each FILE may also be a folder of shards, or a pattern in quotes."
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "FILE"}
    parser.add_argument("--out", required=True, action=Once, metavar="corpus.h5", help="the corpus to write")
    parser.add_argument("--overwrite", action="store_true", help="replace a different corpus at --out")
    parser.add_argument(
        "--time-limit", dest="stop_before", default="", metavar="HH:MM:SS", help="exit with status 75 before this"
    )
    parser.add_argument(
        "--columns",
        action=Once,
        metavar="SOURCE,TARGET",
        help="by name, by language, or by number from 1; with --text, one; with --chat or --prompts, PROMPT,ANSWER; "
        "with --preferences, PROMPT,CHOSEN,REJECTED",
    )
    add = parser.add_argument_group("line-aligned files, SGML or XML").add_argument
    add("--source", **several, help="the text to translate from")
    add("--target", **several, help="its translation, line for line")
    add("--valid-source", **several)
    add("--valid-target", **several)
    add = parser.add_argument_group("both sides in one file").add_argument
    add("--pairs", **several, help="TSV, CSV, ||| pairs, JSON, Parquet, Arrow, TMX, XLIFF or WMT's XML")
    add("--valid-pairs", **several)
    add = parser.add_argument_group("many languages").add_argument
    add("--prefix", action=Once, metavar="TEXT", help="put before each source, such as '<2de> '")
    add("--target-prefix", action=Once, metavar="TEXT", help="put before each target")
    add("--source-lang", action=Once, metavar="CODE", help="for a multilingual model, such as NLLB's fra_Latn")
    add("--target-lang", action=Once, metavar="CODE")
    add("--symbols", nargs="+", action="extend", metavar="TOKEN", help="keep each as one token, added if need be")
    add = parser.add_argument_group("text for a language model").add_argument
    add("--text", **several, help="a document in each file, or in each record of JSON, Parquet or a table")
    add("--valid-text", **several)
    add("--valid-fraction", type=float, metavar="X", help="or hold out this share of the documents")
    add("--tokens", **several, help="tokenised already, by --vocab: Megatron, llm.c, .npy, input_ids or bare ids")
    add("--valid-tokens", **several)
    add("--token-type", choices=["uint16", "uint32"], help="that of bare ids")
    add = parser.add_argument_group("conversations, through the chat template of --vocab MODEL").add_argument
    add("--chat", **several, help="messages, ShareGPT, Alpaca, or a prompt and an answer")
    add("--valid-chat", **several)
    add("--ignore-keys", nargs="+", action="extend", metavar="KEY", help="keys or roles to leave out of each record")
    add = parser.add_argument_group("post-training, for the model of --vocab MODEL").add_argument
    add("--preferences", **several, help="a prompt or source with a chosen and a rejected answer, as text or messages")
    add("--valid-preferences", **several)
    add("--prompts", **several, help="for GRPO: prompts or sources, with any other columns for the rewards")
    add("--valid-prompts", **several)
    add = parser.add_argument_group("vocabulary").add_argument
    add("--vocab-size", type=int, metavar="N", help="default: up to 8000, or 32000 for a large corpus")
    add("--vocab-type", choices=["unigram", "bpe", "char"], help="default: unigram")
    add("--vocab-temperature", type=float, metavar="T", help="sample each FILE by its size to the power 1/T")
    add("--vocab", action=Once, metavar="FILE_OR_MODEL", help="that of a SentencePiece file, corpus, run or model")
    add = parser.add_argument_group("cleaning").add_argument
    add("--max-length", type=int, metavar="N", help="drop longer examples; default: the model's context, or 256")
    add("--max-ratio", type=float, metavar="X", help="drop pairs with one side over X times the other's tokens")
    add("--deduplicate", action="store_true", help="keep only the first of equal examples")
    add(
        "--allow",
        nargs="+",
        action="extend",
        metavar="FAULT",
        help="unknown-tokens, out-of-step, numbers or missing-shards",
    )


def run(args: argparse.Namespace) -> None:
    from mpitrain.comm import world
    from mpitrain.data.prepare import prepare

    flags = {name: value for name, value in vars(args).items() if name != "run"}
    flags["time_limit"] = flags.pop("stop_before")
    if args.vocab is None:  # This spares importing all that opens a model.
        prepare(world(), **flags)
    else:
        from mpitrain.api import preparing

        preparing.prepare(**flags)
