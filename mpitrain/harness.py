"""Lets lm-evaluation-harness score a language model without an export. It needs the extra `harness`.

    lm_eval.simple_evaluate(model=mpitrain.harness.HarnessModel("run"), tasks=["hellaswag"])
    mpiexec -n 2 python -m mpitrain.harness --model mpitrain --model_args model=run --tasks hellaswag

The harness sees one process: every rank gets all requests, and the ranks share them out.
"""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from mpitrain.api.common import PathLike
from mpitrain.api.loading import open_models
from mpitrain.comm import world
from mpitrain.data.chat import ChatTemplate
from mpitrain.decode.scorer import Example, TokenScorer, continuation_example
from mpitrain.decode.text import encode_context
from mpitrain.errors import InputError
from mpitrain.system.hashing import stable_hash

try:
    from lm_eval import utils
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
except ImportError as error:
    raise InputError(
        f"mpitrain.harness needs lm-evaluation-harness ({error}): pip install 'mpitrain[harness]'"
    ) from None

__all__ = ["HarnessModel"]


@register_model("mpitrain")
class HarnessModel(TemplateLM):
    """Takes the arguments of `mpitrain.load`, and those that the harness's own models have for a chat template."""

    def __init__(
        self,
        model: PathLike | Sequence[PathLike],
        batch_size: Any = None,
        max_batch_size: Any = None,
        chat_template_args: Mapping[str, Any] | None = None,
        enable_thinking: bool | None = None,
        **options: Any,
    ) -> None:
        # The harness's command always passes batch sizes and a device, by default "cuda:0". Ours are chosen by rank.
        if options.get("device") not in ("cpu", "cuda"):
            options.pop("device", None)
        super().__init__()
        self.chat_template_kwargs = dict(chat_template_args or {})
        if enable_thinking is not None:
            self.chat_template_kwargs["enable_thinking"] = enable_thinking
        self.loaded = open_models(model, **options)
        self.loaded.require_language_model()
        self.vocabulary = self.loaded.vocabulary

    @property
    def eot_token_id(self) -> int:
        return self.vocabulary.end_id

    @property
    def prefix_token_id(self) -> int:
        return self.vocabulary.start_id

    @property
    def tokenizer_name(self) -> str:
        """It names the harness's cache of rendered requests."""
        return f"{self.vocabulary.digest}-{stable_hash(repr((self.loaded.spec.template, self.chat_template_kwargs))):x}"

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.vocabulary, source=self.loaded.spec.template)

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is False:
            return self.vocabulary.encode([string])[0]
        return encode_context(self.vocabulary, string)

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Without a leading start token, which tokenizing adds again. A last answer is one for the model to finish."""
        text = self.template.render(
            {"messages": chat_history, "chat_template_kwargs": self.chat_template_kwargs},
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )
        if self.vocabulary.start_id == self.vocabulary.end_id:
            return text
        return text.removeprefix(self.vocabulary.decode([[self.vocabulary.start_id]], keep_special=True)[0])

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        examples = [
            continuation_example(context, continuation, self.loaded.window, f"request {number}", truncate=True)
            for number, (_, context, continuation) in enumerate(requests, 1)
        ]
        return [(score.logprob, score.greedy) for score in self.loaded.run(TokenScorer(self.loaded.decoder), examples)]

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        by_request = []
        for request in requests:
            tokens = self.tok_encode(request.args[0])  # With any start token, as the harness's own models have it.
            windows = utils.get_rolling_token_windows(tokens, self.prefix_token_id, self.loaded.window, context_len=1)
            by_request.append([Example([], inputs, labels) for inputs, labels in windows])
        scores = iter(self.loaded.run(TokenScorer(self.loaded.decoder), list(itertools.chain(*by_request))))
        return [math.fsum(next(scores).logprob for _ in examples) for examples in by_request]

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        groups: dict[tuple, list[int]] = {}
        for index, request in enumerate(requests):
            groups.setdefault(tuple(options_of(request.args[1]).items()), []).append(index)
        texts: dict[int, str] = {}
        for options, indices in groups.items():
            generator = self.loaded.generator(**dict(options), truncate=True)
            results = self.loaded.run(generator, [requests[index].args[0] for index in indices])
            texts |= {index: result.text for index, result in zip(indices, results, strict=True)}
        return [texts[index] for index in range(len(requests))]


def options_of(arguments: dict[str, Any]) -> dict[str, Any]:
    given = dict(normalize_gen_kwargs(arguments))
    temperature = given.pop("temperature", 1.0)
    options = {
        "max_tokens": given.pop("max_gen_toks"),
        "temperature": temperature if given.pop("do_sample") else 0.0,
        "top_k": given.pop("top_k", None),
        "top_p": given.pop("top_p", None),
        "stop": tuple(filter(None, given.pop("until"))),
    }
    if given:
        raise InputError(f"the task generates with {', '.join(given)}, which mpitrain does not have")
    return options


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    os.environ["LOCAL_RANK"] = str(world().rank)  # The harness prints and saves its results only where this is 0.
    cli_evaluate()
