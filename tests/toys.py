"""A task that a tiny model learns in a second, and so has right answers: counting words in three languages."""

import itertools
import json
import random
from pathlib import Path

import numpy as np

WORDS = {
    "en": ["one", "two", "three", "four", "five"],
    "de": ["eins", "zwei", "drei", "vier", "fünf"],
    "fr": ["un", "deux", "trois", "quatre", "cinq"],
}
NUMBERS = random.Random(1).sample(list(itertools.product(range(5), repeat=4)), 216)
SPLITS = {"test": NUMBERS[:8], "valid": NUMBERS[8:16], "train": NUMBERS[16:]}
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def sentences(language, split):
    """The same numbers in every language. No two splits share a sentence."""
    return [" ".join(WORDS[language][digit] for digit in number) for number in SPLITS[split]]


def pairs(source, target, split):
    return list(zip(sentences(source, split), sentences(target, split), strict=True))


def write_lines(path, lines):
    Path(path).write_text("".join(line + "\n" for line in lines), "utf-8")
    return path


def write_records(path, records):
    return write_lines(path, map(json.dumps, records))


def write_sentences(folder):
    """Makes train.en, valid.de, test.fr and the like."""
    for language, split in itertools.product(WORDS, SPLITS):
        write_lines(folder / f"{split}.{language}", sentences(language, split))


def conversation(question, answer):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def save_chat_model(folder, width=32, layers=1, template=CHAT_TEMPLATE, every_byte=True):
    """An untrained Llama, in the files of a published one. Its turns do not end in the token that ends a text."""
    import tokenizers
    from safetensors.numpy import save_file

    folder.mkdir(parents=True)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet() if every_byte else [],
        show_progress=False,
    )
    text = [line for language in WORDS for line in sentences(language, "train")]
    tokenizer.train_from_iterator([*text, "system\nuser\nassistant\n"], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    size = tokenizer.get_vocab_size()
    files = {
        "config.json": {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "vocab_size": size,
            "hidden_size": width,
            "intermediate_size": width,
            "num_hidden_layers": layers,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "max_position_embeddings": 256,
            "rope_theta": 100.0,
            "tie_word_embeddings": True,
            "bos_token_id": 0,
            "eos_token_id": 0,
        },
        "generation_config.json": {"bos_token_id": 0, "eos_token_id": [0, 2]},
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "<|endoftext|>",
            "pad_token": "<|endoftext|>",
            "chat_template": template,
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))

    chance = np.random.default_rng(1)
    weights = {"embed_tokens": chance.normal(0, width**-0.5, (size, width)), "norm": np.ones(width)}
    for layer in range(layers):
        for name in ("input_layernorm", "post_attention_layernorm"):
            weights[f"layers.{layer}.{name}"] = np.ones(width)
        for name in ("self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"):
            weights[f"layers.{layer}.{name}_proj"] = chance.normal(0, 0.5 * width**-0.5, (width, width))
    tensors = {f"model.{name}.weight": values.astype(np.float32) for name, values in weights.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder
