"""`mpitrain.load`, and the model that it returns."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mpitrain.api.common import PathLike
from mpitrain.api.loading import LoadedModels, open_models
from mpitrain.decode import introspection, scores
from mpitrain.decode.generator import Prompt, as_texts, check_conversations
from mpitrain.decode.scorer import Example, TokenScorer, check_positions, summed, translation_example, windows
from mpitrain.decode.text import encode_context
from mpitrain.errors import InputError


def check_lists(**lists: Sequence[Any]) -> None:
    for name, lines in lists.items():
        if isinstance(lines, str):
            raise InputError(f"{name} must be a list of lines, not one string")


class Model:
    """A trained model or an ensemble, spread over the ranks. Every rank makes the same calls and gets every result."""

    def __init__(self, loaded: LoadedModels) -> None:
        self._loaded = loaded
        self._engine = loaded.engines[0]

    def __repr__(self) -> str:
        return f"<mpitrain model: {self._loaded.description}>"

    def translate(
        self,
        lines: Sequence[str],
        beam: int | None = None,
        length_penalty: float | None = None,
        prefix: str | None = None,
        *,
        target_prefix: str | None = None,
        source_lang: str | None = None,
        target_lang: str | None = None,
        max_tokens: int | None = None,
        nbest: int | None = None,
        mbr: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
    ) -> list[Any]:
        """One translation for each line, in order. What is not given is the model's own; the beam is otherwise 4.

        `prefix` goes before each line, as T5 needs, and each translation starts with `target_prefix`. With `nbest`,
        a line gets a list of hypotheses, best first, each with `text`, `logprob` and `score`. `temperature`, `top_k` or
        `top_p` samples instead of searching, and `mbr=N` gives the one of N samples that is nearest to the others.
        """
        check_lists(lines=lines)
        translator = self._loaded.translator(
            beam=beam,
            length_penalty=length_penalty,
            prefix=prefix,
            target_prefix=target_prefix,
            source_lang=source_lang,
            target_lang=target_lang,
            max_tokens=max_tokens,
            nbest=nbest,
            mbr=mbr,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
        )
        translations = self._loaded.run(translator, lines)
        if nbest is None:
            return [translation.text for translation in translations]
        return [translation.as_json()["hypotheses"] for translation in translations]

    def evaluate(
        self,
        sources: Sequence[str],
        references: Sequence[str] | Sequence[Sequence[str]],
        tokenize: str | None = None,
        metric: str | Sequence[str] = (),
        **search: Any,
    ) -> dict[str, Any]:
        """`bleu` and `chrf`, or each `metric`, and sacreBLEU's `signature`. Takes `translate`'s keywords.

        `references` is a list of lines, or several such lists. The tokenizer is by default `13a`, or one that suits a
        script without spaces.
        """
        check_lists(sources=sources, references=references)
        if "nbest" in search:
            raise InputError("evaluate scores the best translation, so it takes no nbest")
        lists: Any = [references] if not len(references) or isinstance(references[0], str) else references
        metrics = scores.Metric(len(sources), lists, tokenize, self._loaded.console, as_texts(metric))
        return metrics.score(self.translate(sources, **search))

    def evaluate_text(self, documents: Sequence[str]) -> dict[str, Any]:
        """`loss`, `perplexity` and `tokens`, with each document read alone, in consecutive windows."""
        loaded = self._loaded
        vocabulary = loaded.vocabulary
        loaded.require_language_model()
        documents = [documents] if isinstance(documents, str) else documents
        examples = [
            example
            for ids in vocabulary.encode(documents)
            for example in windows([vocabulary.start_id, *ids], loaded.window)
        ]
        if not examples:
            raise InputError("there is no text to evaluate")
        total = summed(loaded.run(TokenScorer(loaded.decoder), examples))
        loss = -total.logprob / total.tokens
        return {"loss": loss, "perplexity": math.exp(min(loss, 700)), "tokens": total.tokens}

    def generate(
        self,
        prompt: str | Sequence[Prompt],
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        *,
        chat: bool = False,
        stop: str | Sequence[str] = (),
        samples: int | None = None,
        truncate: bool = False,
    ) -> Any:
        """The prompt with its continuation, which ends before any text in `stop`. A list of prompts gives a list.

        With `chat`, a prompt is a user's message, and the result is the answer alone. So it is for a prompt in the list
        that is a conversation: a list of messages, or a record with `messages` and perhaps `tools`. What is not given
        is the model's own. A prompt that does not fit is refused, unless `truncate` lets the model read only its end.
        With `samples`, each prompt gets a list of so many results.
        """
        prompts = [prompt] if isinstance(prompt, str) else prompt
        check_conversations(prompts)
        generator = self._loaded.generator(
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            chat=chat,
            stop=stop,
            samples=samples,
            truncate=truncate,
        )
        texts = [result.texts if samples else result.texts[0] for result in self._loaded.run(generator, prompts)]
        return texts[0] if isinstance(prompt, str) else texts

    def score(
        self,
        sources: Sequence[str],
        targets: Sequence[str],
        prefix: str | None = None,
        *,
        target_prefix: str | None = None,
        source_lang: str | None = None,
        target_lang: str | None = None,
        truncate: bool = False,
    ) -> list[dict[str, Any]]:
        """For each pair, the target's `logprob` after its source (natural, summed), and its number of `tokens`.

        A translator's end token is scored; a language model's is not, and nor is a prefix or a language code.
        """
        check_lists(sources=sources, targets=targets)
        if len(sources) != len(targets):
            raise InputError(f"there are {len(sources):,} sources and {len(targets):,} targets")
        choice = {
            "prefix": prefix,
            "target_prefix": target_prefix,
            "source_lang": source_lang,
            "target_lang": target_lang,
        }
        pairs = list(zip(sources, targets, strict=True))
        return [score.as_json() for score in self._loaded.run(self._loaded.pair_scorer(choice, truncate), pairs)]

    def score_chat(self, conversations: Sequence[Prompt], *, truncate: bool = False) -> list[dict[str, Any]]:
        """For each conversation, the `logprob` and the number of the `tokens` that would carry loss in training."""
        check_lists(conversations=conversations)
        check_conversations(conversations)
        return [score.as_json() for score in self._loaded.run(self._loaded.chat_scorer(truncate), conversations)]

    def logits(self, text: str, target: str | None = None) -> np.ndarray:
        """[tokens, vocabulary]: row i predicts what follows token i.

        For a translator, `text` is the source, and the rows are those of the start token and of `target`.
        """
        example = self._example(text, target)
        return introspection.logits(self._engine, example.source, example.inputs)

    def hidden_states(self, text: str, target: str | None = None) -> np.ndarray:
        """[layers + 1, tokens, width], as in Transformers: the embeddings, then each layer's output, the last normed.

        A translator gives its encoder's for `text`, or with `target` its decoder's.
        """
        example = self._example(text, target)
        stack = "encoder" if self._loaded.translates and target is None else "decoder"
        return introspection.hidden_states(self._engine, example.source, example.inputs, stack)

    def _example(self, text: str, target: str | None) -> Example:
        loaded = self._loaded
        vocabulary = loaded.vocabulary
        if len(loaded.engines) > 1:
            raise InputError("an ensemble has no logits or hidden states of its own: load one of its members")
        if loaded.translates:
            tagger = loaded.tagger({}, needs_language=False)
            example = translation_example(loaded.engines, tagger, (text, target or ""), "the text")
        elif target is None:
            example = Example([], encode_context(vocabulary, text), [])
        else:
            raise InputError(f"{loaded.name} is a language model, which takes one text and no target")
        check_positions(loaded.engines, example, "the text")
        return example

    def close(self) -> None:
        """Frees the model's communicators."""
        self._loaded.close()


def load(
    model: PathLike | Sequence[PathLike],
    *,
    average: int | None = None,
    best: bool = False,
    last: bool = False,
    ignore_generation_config: bool = False,
    settings: Mapping[str, Any] | None = None,
    comm: Any = None,
    **layout: Any,
) -> Model:
    """Opens a run, a checkpoint, a Hugging Face model or a PEFT adapter; a list of them is an ensemble.

    A run gives its best checkpoint if it was validated, which `best` insists on. `last` takes its newest, and
    `average=N` the mean of its N newest. Layout flags are keywords (`tp=`, `device=`).
    """
    loaded = open_models(
        model,
        average=average,
        best=best,
        last=last,
        ignore_generation_config=ignore_generation_config,
        settings=settings,
        comm=comm,
        **layout,
    )
    return Model(loaded)
