"""The settings of a run. `docs/settings.md` is generated from their ranges and help."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal

from mpitrain.config.kinds import Amount, Count, Duration, PositiveAmount, Rule, Share, between
from mpitrain.config.layout import Layout
from mpitrain.config.marks import Mark, marked
from mpitrain.config.model import ModelConfig

MOST_STEPS = 10**12
MOST_BATCH_TOKENS = 1 << 28
Steps = Annotated[int, between(0, MOST_STEPS)]
Weight = Annotated[float, Rule("0 or more, and at most 1e18", lambda value: 0 <= value <= 1e18)]


def steps_in(text: str) -> range:
    """Empty unless the text is A-B or one number."""
    found = re.fullmatch(r"\s*([0-9]{1,13})(?:\s*-\s*([0-9]{1,13}))?\s*", text)
    return range(max(int(found[1]), 1), int(found[2] or found[1]) + 1) if found else range(0)


StepRange = Annotated[str, Rule("A-B or one step", steps_in)]


@dataclass(frozen=True)
class DataConfig:
    corpora: tuple[str, ...] = ()
    """The corpus, or several that share a vocabulary."""
    weights: tuple[Weight, ...] = marked((), Mark.PACE)
    """Each corpus's share of a batch; by default, its share of the data. One of weight 0 is only validated."""
    temperature: Annotated[float, between(0.1, 1000)] = marked(1.0, Mark.PACE)
    """Each corpus's share is raised to the power 1 / temperature, which favours small ones; 5 is usual."""
    window: Annotated[int, between(0, 1 << 24)] = marked(0, Mark.FIXED | Mark.PLANNED | Mark.ZERO_UNSETS)
    """The sequence length for a corpus of text; by default what the model reads, or a smaller batch."""
    isolate_documents: bool = False
    """In packed text, attention stays inside a document, and its positions start at 0."""
    subword_dropout: Share = 0.0
    """The strength of subword sampling; 0 is off. Batches are still cut by the stored lengths."""


@dataclass(frozen=True)
class TrainConfig:
    preset: str = ""
    """One of `tiny`, `small`, `base`, `big` and `gpt2`; by default `tiny`, or `gpt2` for a corpus of text."""
    init: str = ""
    """A model whose shape and weights a new run starts from."""
    branch: str = ""
    """A run, or `RUN@STEP`, whose checkpoint a new run goes on from, with its settings, state and place in the data."""
    seed: Count = marked(1, Mark.FIXED)
    """Decides the initial weights, the order of examples and dropout."""
    steps: Annotated[int, between(1, MOST_STEPS)] = marked(2000, Mark.RATE)
    """Optimizer steps in all. A run from `--init` takes 3 epochs by default."""
    epochs: Annotated[float, between(0, 1_000_000)] = marked(0.0, Mark.PACE)
    """Above 0, passes over the data, which then decide the number of steps."""
    total_tokens: Annotated[float, between(0, 10**18)] = marked(0.0, Mark.PACE)
    """Above 0, the target tokens to train on, which then decide the number of steps."""
    anneal: Steps = marked(0, Mark.RATE)
    """The rate falls in a line to `final_lr` over so many last steps. With no other length, they are the next ones."""
    batch_tokens: Annotated[int, between(1, MOST_BATCH_TOKENS)] = marked(4096, Mark.PACE | Mark.PLANNED)
    """Tokens that carry loss in one step, over all ranks. A fine-tune on few examples takes fewer, down to 512."""
    first_batch_tokens: Annotated[int, between(0, MOST_BATCH_TOKENS)] = marked(0, Mark.PACE)
    """Above 0, the first step's batch, which grows in a line to `batch_tokens`."""
    ramp_steps: Annotated[int, between(0, 10_000_000)] = marked(0, Mark.PACE)
    """The steps over which the batch grows."""
    bitwise: bool = marked(False, Mark.PLANNED)
    """Gives the same bits on any number of ranks and threads. It refuses GPUs, `tp`, `cp`, `ep` and `tiles`."""
    piece_tokens: Annotated[int, between(1, MOST_BATCH_TOKENS)] = marked(1024, Mark.PLANNED)
    """Under `bitwise`, the target tokens in a micro-batch. Another value gives other bits."""
    optimizer: Literal["adamw", "muon"] = marked("adamw", Mark.FIXED | Mark.PLANNED)
    """Muon updates the layers' matrices, and leaves embeddings, the head and vectors to AdamW."""
    lr: Amount = marked(0.003, Mark.RATE)
    """The peak learning rate. With `--init` the default is 5e-5, or 2e-4 for LoRA."""
    lr_scale: Mapping[str, Amount] = field(default_factory=dict, hash=False)
    """Multipliers of the learning rate, by patterns of parameter names such as `encoder.*`. The last match counts."""
    warmup: Steps = marked(400, Mark.RATE)
    """Steps over which the rate rises to its peak. By default at most half the run, or a tenth with `--init`."""
    decay: Literal["inverse-sqrt", "cosine", "constant", "linear", "wsd"] = marked("inverse-sqrt", Mark.RATE)
    """The rate's schedule after the warm-up. With `--init` the default is `linear`."""
    final_lr: Amount = marked(0.0, Mark.RATE)
    """Where `cosine` ends, at the last step; `linear` and `wsd` would reach it one step later."""
    cooldown: Annotated[float, Rule("above 0 and at most 1", lambda value: 0 < value <= 1)] = marked(0.2, Mark.RATE)
    """Under `wsd`, the last share of the steps, over which the rate falls linearly."""
    schedule: str = ""
    """The name of a learning-rate schedule from `mpitrain.extend`, which replaces `warmup` and `decay`."""
    beta1: Share = 0.9
    """AdamW's decay of the first moment."""
    beta2: Share = 0.98
    """AdamW's decay of the second moment."""
    epsilon: PositiveAmount = 1e-9
    """AdamW's epsilon."""
    weight_decay: Amount = 0.0
    """Weight decay on matrices, embeddings included; not on biases or norms."""
    clip: Amount = 1.0
    """The largest gradient norm; 0 turns clipping off."""
    skip_spikes: Amount = 0.0
    """Skips a step whose loss or gradient norm is this many standard deviations above recent ones; 0 is off."""
    skip_steps: tuple[StepRange, ...] = ()
    """Steps that use up their batches and change nothing. A resumed run adds to those that it has."""
    label_smoothing: Share = 0.1
    """The probability that is spread over the whole vocabulary."""
    dropout: Share = 0.1
    """Dropout on embeddings and residual branches."""
    attention_dropout: Share = 0.0
    """Dropout on attention weights."""
    activation_dropout: Share = 0.0
    """Dropout inside the feed-forward layers."""
    consistency: Amount = marked(0.0, Mark.PLANNED)
    """R-Drop's alpha: each example passes twice, and the loss gains the two passes' KL divergence; 0 is off."""
    loss: str = marked("cross-entropy", Mark.PLANNED)
    """`cross-entropy`, `dpo`, `ipo`, `simpo`, `cpo`, `grpo`, `distill` or an extension's. By default the corpus's."""
    beta: Amount = marked(0.0, Mark.PLANNED)
    """A preference loss's beta, by default 0.1; or the weight of GRPO's KL term."""
    simpo_gamma: Amount = 0.5
    """The margin that SimPO asks for."""
    cpo_alpha: Amount = 1.0
    """The weight of the chosen answers' cross-entropy in CPO."""
    teacher: str = marked("", Mark.PLANNED)
    """A model with the same vocabulary, whose predictions the run learns (distillation)."""
    teacher_temperature: Annotated[float, between(0.01, 100)] = 1.0
    """It divides both models' logits where they are compared."""
    teacher_weight: Annotated[float, between(0, 1)] = 0.5
    """The teacher's share of the loss; the rest is the cross-entropy."""
    rewards: tuple[str, ...] = ()
    """For GRPO: `exact`, `number`, `chrf`, `bleu` or an extension's. Several add up."""
    batch_prompts: Annotated[int, between(1, 1 << 20)] = marked(32, Mark.PACE | Mark.PLANNED)
    """GRPO's prompts in one step, over all ranks."""
    group_size: Annotated[int, between(2, 4096)] = marked(8, Mark.PLANNED)
    """GRPO's samples of each prompt."""
    max_new_tokens: Annotated[int, between(1, 1 << 20)] = marked(512, Mark.PLANNED)
    """The most tokens of a sample, within the model's context."""
    sample_temperature: Annotated[float, between(0.01, 100)] = 1.0
    """Divides the logits, in sampling and in GRPO's loss."""
    loss_terms: tuple[str, ...] = ()
    """Names of terms from `mpitrain.extend` that are added to each token's training loss."""
    balance: Amount = 0.1
    """The weight of the loss that evens out the experts' loads. With `--init` the default is 0."""
    freeze: tuple[str, ...] = marked((), Mark.FIXED | Mark.PLANNED)
    """Patterns of the names of parameters that do not train, such as `encoder.*`."""
    first_new_token: Count = marked(0, Mark.FIXED | Mark.PLANNED)
    """Above 0, the rows of this token and all later ones train even in a frozen embedding or head. `--init` sets it."""
    lora_rank: Annotated[int, between(0, 4096)] = marked(0, Mark.FIXED | Mark.PLANNED)
    """Above 0, the model is frozen, and low-rank adapters of this rank train (LoRA)."""
    lora_alpha: Amount = marked(0.0, Mark.FIXED)
    """An adapter's output is scaled by alpha / rank; 0 is twice the rank."""
    lora_dropout: Share = 0.0
    """Dropout on the adapters' inputs."""
    lora_targets: tuple[str, ...] = marked((), Mark.FIXED | Mark.PLANNED)
    """The projections that get adapters, as `query` or PEFT's `q_proj`; by default all."""
    eval_every: Steps = 500
    """Steps between validations, with one more at the last step; 0 turns validation off."""
    eval_sentences: Count = 1000
    """How many of a corpus's validation examples are decoded, for BLEU or a reward. The loss covers them all."""
    eval_beam: Annotated[int, between(1, 1024)] = 1
    """The beam for validation BLEU."""
    bleu_tokenizer: str = ""
    """sacreBLEU's tokenizer for validation; by default one that suits the script of each corpus's references."""
    best_by: str = "loss"
    """Picks the best checkpoint: the corpora's mean `loss`, `bleu`, `accuracy` or `reward`, or a callback's key."""
    patience: Count = 0
    """Finishes after this many validations in a row without a better score; 0 never does."""
    save_every: Steps = 500
    """Steps between checkpoints; 0 leaves it to `save_minutes`. The last step is always saved."""
    save_minutes: Amount = 30.0
    """Minutes after which a checkpoint is due in any case; 0 turns this off."""
    keep: Count = 5
    """How many of the newest checkpoints are kept, beside the best and the finished ones; 0 keeps all."""
    keep_every: Steps = 0
    """Checkpoints are saved at multiples of this step, and never pruned."""
    time_limit: Duration = marked("", Mark.ONE_START)
    """Saves and exits with status 75 before this much time has passed. It holds for one start."""
    timeout: PositiveAmount = 600.0
    """Seconds that a rank waits for others before the watchdog ends the job."""
    profile: bool = marked(False, Mark.ONE_START)
    """Writes a timeline for Perfetto to `RUN/profile.json`, and prints where the time goes. It holds for one start."""
    peak_teraflops: Amount = 0.0
    """One rank's peak rate, for the MFU in the log. With 0, a CPU's rate is measured, and a GPU shows no MFU."""
    tensorboard: bool = False
    """Also writes event files to `RUN/tensorboard` (extra `tensorboard`)."""

    @property
    def samples(self) -> bool:
        """Whether the model writes its own examples."""
        return self.loss == "grpo"

    @property
    def group_tokens(self) -> int:
        """The most that a prompt's samples have together, which is what it counts for in a batch."""
        return self.group_size * self.max_new_tokens

    def budget_at(self, step: int) -> int:
        """The most target tokens in a step's batch."""
        if step > self.ramp_steps:
            return self.batch_tokens
        return self.first_batch_tokens + (self.batch_tokens - self.first_batch_tokens) * (step - 1) // self.ramp_steps

    @property
    def fixed_piece_tokens(self) -> int:
        """0 where the layout decides the micro-batches."""
        return self.piece_tokens if self.bitwise else 0

    def most_pieces(self, target_rows: float) -> int:
        """Under `bitwise`. Each of GRPO's prompts may end a piece early."""
        return math.ceil(target_rows / self.piece_tokens) + self.batch_prompts * self.samples

    def skips(self, step: int) -> bool:
        return any(step in steps_in(steps) for steps in self.skip_steps)


@dataclass(frozen=True)
class Config:
    data: DataConfig = DataConfig()
    model: ModelConfig = marked(ModelConfig(), Mark.FIXED | Mark.PLANNED)
    train: TrainConfig = TrainConfig()
    layout: Layout = marked(Layout(), Mark.ONE_START)
