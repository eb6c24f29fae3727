"""Untrained translators that Transformers has saved, as stand-ins for published ones."""

import json

import pytest
from sentencepiece import SentencePieceTrainer

from tests import toys

TEXT = [line for language in toys.WORDS for line in toys.sentences(language, "train")]


def import_transformers():
    pytest.importorskip("torch", reason="oracle: PyTorch is not installed").manual_seed(1)
    return pytest.importorskip("transformers", reason="oracle: Transformers is not installed")


def save_t5(folder):
    transformers = import_transformers()
    import tokenizers

    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([*TEXT, "translate: "] * 2, special_tokens=["<pad>", "</s>"], show_progress=False)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(tokenizer.to_str()), pad_token="<pad>", eos_token="</s>"
    ).save_pretrained(folder)
    config = transformers.T5Config(
        vocab_size=tokenizer.get_vocab_size(),
        d_model=32,
        d_kv=8,
        d_ff=32,
        num_layers=2,
        num_heads=4,
        decoder_start_token_id=0,
    )
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder)
    return folder


def save_nllb(folder):
    transformers = import_transformers()
    folder.mkdir()
    with (folder / "sentencepiece.bpe.model").open("wb") as file:
        options = {"model_type": "bpe", "vocab_size": 200, "hard_vocab_limit": False, "minloglevel": 2}
        SentencePieceTrainer.Train(sentence_iterator=iter(TEXT), model_writer=file, **options)
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "NllbTokenizer"}))
    codes = ["eng_Latn", "fra_Latn", "deu_Latn"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=codes)
    tokenizer.save_pretrained(folder)
    stack = {"layers": 1, "attention_heads": 4, "ffn_dim": 32, "layerdrop": 0.0}
    stacks = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in stack.items()}
    config = transformers.M2M100Config(vocab_size=len(tokenizer), d_model=32, init_std=0.1, **stacks)
    transformers.M2M100ForConditionalGeneration(config).save_pretrained(folder)
    return folder
