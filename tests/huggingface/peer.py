"""Small random models of Transformers, and what they compute. Importing it skips without PyTorch."""

import contextlib
import functools
import io
import json

import numpy as np
import pytest
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from mpitrain.data.synthetic import generate
from tests.huggingface.ours import our_logits

torch = pytest.importorskip("torch", reason="oracle: PyTorch is not installed")
transformers = pytest.importorskip("transformers", reason="oracle: Transformers is not installed")
tokenizers = pytest.importorskip("tokenizers", reason="oracle: tokenizers is not installed")
torch.set_num_threads(1)
transformers.logging.disable_progress_bar()

PAIRS = generate(80, seed=5)
SOURCES, TARGETS = map(list, zip(*PAIRS, strict=True))
MARKS = {"vocab_size": 307, "pad_token_id": 0, "eos_token_id": 1}
GPT2 = MARKS | {"n_embd": 24, "n_layer": 2, "n_head": 6, "n_positions": 96, "bos_token_id": 1}
LLAMA = MARKS | {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 12, "intermediate_size": 34}
LLAMA |= {"bos_token_id": 2, "max_position_embeddings": 96}
T5 = MARKS | {"d_model": 20, "d_kv": 3, "d_ff": 34, "num_layers": 2, "num_heads": 6, "decoder_start_token_id": 0}
T5 |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
MARIAN = MARKS | {"d_model": 24, "decoder_start_token_id": 0, "forced_eos_token_id": None, "encoder_layers": 1}
MARIAN |= {"decoder_layers": 2, "encoder_attention_heads": 6, "decoder_attention_heads": 6}
MARIAN |= {"encoder_ffn_dim": 34, "decoder_ffn_dim": 34, "max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
GROUPED = LLAMA | {"num_key_value_heads": 6, "head_dim": 8}
GEMMA3 = GROUPED | {"sliding_window": 5, "sliding_window_pattern": 2, "query_pre_attn_scalar": 3}
GEMMA3 |= {"rope_scaling": {"rope_type": "linear", "factor": 4.0}, "rope_theta": 90.0, "rope_local_base_freq": 20.0}
ROUTED = {"num_local_experts": 5, "num_experts_per_tok": 3, "intermediate_size": 12}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.22, "logits_scaling": 6.0, "attention_multiplier": 0.3}
QWEN3_5 = GROUPED | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "full_attention_interval": 2}
QWEN3_5 |= {"linear_key_head_dim": 6, "linear_value_head_dim": 5, "partial_rotary_factor": 0.5}
SHARED = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 12}
MODELS = {
    "gpt2": ("gpt2", GPT2),
    "gpt2-untied": ("gpt2", GPT2 | {"tie_word_embeddings": False, "n_inner": 34, "scale_attn_weights": False}),
    "llama": ("llama", LLAMA | {"num_key_value_heads": 6, "head_dim": 4, "rope_theta": 50.0}),
    "llama-biases": ("llama", LLAMA | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama3": ("llama", GROUPED | {"rope_parameters": LLAMA3, "attention_bias": True}),
    "mistral": ("mistral", GROUPED | {"sliding_window": 5}),
    "mistral-unwindowed": ("mistral", GROUPED | {"sliding_window": None}),
    "qwen2": ("qwen2", GROUPED | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
    "qwen3": ("qwen3", GROUPED | {"tie_word_embeddings": True}),
    "gemma3": ("gemma3_text", GEMMA3),
    "qwen3.5": ("qwen3_5_text", QWEN3_5),
    "qwen3.5-moe": ("qwen3_5_moe_text", QWEN3_5 | SHARED | {"tie_word_embeddings": True}),
    "mixtral": ("mixtral", GROUPED | ROUTED | {"sliding_window": 5}),
    "qwen3_moe": ("qwen3_moe", GROUPED | ROUTED | {"moe_intermediate_size": 8, "norm_topk_prob": True}),
    "olmoe": ("olmoe", LLAMA | ROUTED | {"num_key_value_heads": 6}),
    "granitemoe": ("granitemoe", LLAMA | ROUTED | GRANITE | {"attention_bias": True, "tie_word_embeddings": True}),
    "t5": ("t5", T5),
    "t5-gated": ("t5", T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 1}),
    "marian": ("marian", MARIAN | {"activation_function": "swish", "scale_embedding": True}),
    "pegasus": ("pegasus", MARIAN),
    "mt5": ("mt5", T5),
    "bart": ("bart", MARIAN | {"bos_token_id": 2, "decoder_start_token_id": 1}),
    "mbart": ("mbart", MARIAN | {"scale_embedding": True}),
    "m2m_100": ("m2m_100", MARIAN | {"decoder_start_token_id": 1, "encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0}),
}


def save_tokenizer(folder, model_type):
    if model_type == "marian":
        return save_marian_tokenizer(folder)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(SOURCES, 300, show_progress=False, special_tokens=["<pad>", "</s>", "<s>"])
    translates = transformers.AutoConfig.for_model(model_type).is_encoder_decoder
    template = {"gpt2": "$A", "bart": "<s> $A </s>"}.get(model_type, "$A </s>" if translates else "<s> $A")
    marks = [("</s>", 1), ("<s>", 2)]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(template, special_tokens=marks)
    tokenizer = tokenizers.Tokenizer.from_str(tokenizer.to_str())
    roles = {
        "pad_token": "<pad>",
        "eos_token": "</s>",
        "bos_token": "<s>",
        "chat_template": "{{ messages[0].content }}",
    }
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **roles).save_pretrained(folder)


def save_marian_tokenizer(folder):
    pieces = ["<pad>", "</s>", "<unk>"]
    for side, lines in (("source", SOURCES), ("target", TARGETS)):
        model = io.BytesIO()
        options = {"vocab_size": 120, "hard_vocab_limit": False, "minloglevel": 2, "character_coverage": 1.0}
        SentencePieceTrainer.Train(sentence_iterator=iter(lines), model_writer=model, **options)
        (folder / f"{side}.spm").write_bytes(model.getvalue())
        processor = SentencePieceProcessor(model_proto=model.getvalue())
        pieces += processor.IdToPiece(list(range(3, len(processor))))
    pieces = [*dict.fromkeys(pieces), *(f"▁spare{number}" for number in range(MARKS["vocab_size"]))]
    (folder / "vocab.json").write_text(json.dumps(dict(zip(pieces, range(MARKS["vocab_size"]), strict=False))))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "MarianTokenizer"}))


def auto_class(config):
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def is_sinusoid_table(model, name):
    return "embed_positions" in name and model.config.model_type not in ("bart", "mbart")


def save_random(folder, name):
    """Biases and norms are random too: as Transformers starts them, a mix-up among them would not show."""
    model_type, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **settings)
    torch.manual_seed(1)
    model = auto_class(config).from_config(config)
    if name in ("t5-gated", "mt5"):
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    for key, tensor in model.state_dict().items():
        if not is_sinusoid_table(model, key):
            tensor.normal_(float("norm.weight" in key or ("ln_" in key and key.endswith("weight"))), 0.3)
    model.save_pretrained(folder)
    save_tokenizer(folder, model_type)
    return folder


def rms_norm(module, x):
    return torch.nn.functional.rms_norm(x, x.shape[-1:], module.weight, module.variance_epsilon)


class StayInFloat64(torch.overrides.TorchFunctionMode, contextlib.ContextDecorator):
    """Qwen3.5 rounds its norms and its rule to float32 whatever the model's type, which reaches our bounds."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def widened(value):
            return torch.float64 if value is torch.float32 else value

        function = torch.Tensor.double if function is torch.Tensor.float else function
        return function(*map(widened, args), **{key: widened(value) for key, value in (kwargs or {}).items()})


def load(folder, dtype=torch.float32):
    """With stock classes, and with no tensor missing, left over or made up."""
    config = transformers.AutoConfig.from_pretrained(folder)
    experts = {"experts_implementation": "eager"} if hasattr(config, "num_experts_per_tok") else {}  # for float64
    model, report = auto_class(config).from_pretrained(folder, dtype=dtype, output_loading_info=True, **experts)
    assert not any(report.values()), report
    for norm in (module for module in model.modules() if type(module).__name__ == "MT5LayerNorm"):
        # Its own rounds to float32 whatever the model's type, which unscaled attention enlarges past our bound.
        norm.forward = functools.partial(rms_norm, norm)
    if dtype == torch.float64 and config.model_type.startswith("qwen3_5"):
        model.model.forward = StayInFloat64()(model.model.forward)
    return model


def random_ids(saved, count):
    """Without the padding token, which M2M-100 gives no position."""
    return np.random.default_rng(count).integers(1, saved.vocabulary.size, size=count).tolist()


def their_logits(model, source, inputs):
    if model.config.is_encoder_decoder:
        return model(input_ids=torch.tensor([source]), decoder_input_ids=torch.tensor([inputs])).logits[0]
    return model(input_ids=torch.tensor([inputs])).logits[0]


def logit_error(comm, saved, model, source=None, inputs=None, **layout):
    """The largest difference, as a share of the logits' range."""
    source, inputs = source or random_ids(saved, 19), inputs or random_ids(saved, 15)
    theirs = their_logits(model, source, inputs).detach().numpy()
    return np.abs(our_logits(comm, saved, source, inputs, **layout) - theirs).max() / np.ptp(theirs)


def replace_by_gradients(model, examples):
    def loss():
        return sum(
            torch.nn.functional.cross_entropy(
                their_logits(model, source, inputs), torch.tensor(labels), reduction="sum"
            )
            for source, inputs, labels in examples
        )

    replace_by_gradients_of(model, loss)


def replace_by_gradients_of(model, loss):
    for module in model.modules():
        if isinstance(module, torch.nn.Embedding):
            module.padding_idx = None  # which would freeze one row
    tensors = [tensor for name, tensor in model.named_parameters() if not is_sinusoid_table(model, name)]
    tensors += [model.final_logits_bias.requires_grad_()] if hasattr(model, "final_logits_bias") else []
    loss().backward()
    for tensor in tensors:
        tensor.data = tensor.grad
    for module in model.modules():
        if type(module).__name__ in ("Gemma3RMSNorm", "Qwen3_5RMSNorm", "Qwen3_5MoeRMSNorm"):
            module.weight.data -= 1  # which the import adds again
