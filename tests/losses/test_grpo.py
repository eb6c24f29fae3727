"""GRPO, from a corpus of prompts to a trained run."""

import math
import shutil

import numpy as np
import pytest

import mpitrain
from mpitrain import extend
from mpitrain.data.corpus import Corpus
from mpitrain.data.formats.prompts import PromptRecord
from mpitrain.decode import rewards
from mpitrain.decode.decoder import Decoder
from mpitrain.errors import InputError, MpitrainError
from mpitrain.losses.grpo import PolicyGradient, advantages
from mpitrain.model import Transformer
from mpitrain.model.extensions import REWARDS
from mpitrain.parallel.collator import Collator
from mpitrain.resolve.batch_of_step import examples_of
from mpitrain.run.files import saved_steps
from mpitrain.weights.choosing import open_checkpoint
from mpitrain.weights.huggingface import open_pretrained
from tests import commands, rewarded, tiny, toys
from tests.launch import ROOT


@pytest.fixture(autouse=True)
def no_rewards(monkeypatch):
    monkeypatch.setattr(REWARDS, "entries", {})


@pytest.fixture(scope="module")
def prompts(solo, corpora, tmp_path_factory):
    return rewarded.prepare(solo, corpora, tmp_path_factory.mktemp("prompts"), "llama")


def watched():
    """Registers a reward of that name, and gives the calls that it gets."""
    calls = []

    @extend.reward("watched")
    def watch(**columns):
        calls.append(columns)
        return [len(set(text)) for text in columns["completions"]]

    return calls


def test_advantages_leave_out_what_has_no_reward():
    np.testing.assert_allclose(advantages(np.array([1, np.nan, 3])), np.array([-1, 0, 1]) / (2**0.5 + 1e-4))
    for tied in ([0.1] * 7, [np.nan, 2], [np.nan] * 2):
        assert not advantages(np.array(tied)).any()


@pytest.mark.parametrize(
    ("completion", "answer", "reward"),
    [
        ("3 + 4 = 7.", "It is 3+4\n#### 7", 1),
        ("$1,250.50", "1250.5", 1),
        ("10-3", "3", 1),
        ("It is \N{MINUS SIGN}3", "-3", 1),
        ("1,2,3", "3", 1),
        ("about .5", "0.50", 1),
        ("0.00001", str(1e-5), 1),
        ("a loss: -$3.50", "-3.5", 1),
        (r"\boxed{1{,}234}", "234", 0),
        (r"$-\dfrac{1}{2}$", "-0.5", 1),
        ("1/4", "3/4", 0),
        ("2", r"\frac{1}{2}", 0),
        ("1/0", "0", 1),
        ("7, or 8", "7", 0),
        ("seven", "7", 0),
        ("7", "seven", None),
        ("5", "-3,5", None),
        ("234", "1 234", None),
    ],
)
def test_the_last_number_counts(completion, answer, reward):
    assert rewards.number(completion, answer) == reward


def test_answers_with_decimal_commas_are_refused(solo):
    records = [PromptRecord("?", answer, {}) for answer in ("1,234", "1.250,75")]
    with pytest.raises(InputError, match=r"answers such as '1.250,75'.*decimal point"):
        rewards.Rewards(["number"], solo).check_answers(records, "here")


def test_a_function_is_called_as_trl_calls_it(solo):
    @extend.reward("mixed")
    async def mixed(completions, level, absent, unit="m"):
        assert (level, absent, unit) == ([2, 2], [None, None], "m")
        return [None if completion == [{"role": "assistant", "content": "b"}] else 3 for completion in completions]

    record = PromptRecord({"messages": [{"role": "user", "content": "?"}]}, " a", {"level": 2, "id": 1})
    table = rewards.Rewards(["exact", "mixed"], solo).of(record, "here", ["a\n", "b"], [[1], [2]])
    np.testing.assert_array_equal(table, [[1, 3], [0, np.nan]])
    assert rewards.total(table).tolist() == [4, 0]


def test_the_log_and_inspect_describe_what_the_reward_saw(solo, prompts, tmp_path):
    calls = watched()
    run = rewarded.train(solo, prompts, tmp_path, rewards=["watched"], epochs=1, steps=None, eval_every=3)
    assert sorted(call["id"][0] for call in calls[:13]) == list(range(13))
    for record, groups in zip(tiny.records(run), (calls[:5], calls[5:10], calls[10:13]), strict=True):
        scores = [len(set(text)) for call in groups for text in call["completions"]]
        ids = [ids for call in groups for ids in call["completion_ids"]]
        assert (record["reward"], record["reward_std"]) == pytest.approx((np.mean(scores), np.std(scores, ddof=1)))
        assert record["tokens"] == sum(map(len, ids)) == round(record["completion_tokens"] * 3 * len(groups))
        shown = list(examples_of(run, record["step"]))
        assert [one["text"].endswith(call["prompts"][0]) for one, call in zip(shown, groups, strict=True)] == [1] * len(
            groups
        )
        assert [one["documents"][0]["record"] for one in shown] == [call["id"][0] + 1 for call in groups]
    (validation,) = tiny.records(run, "valid_reward")
    model = mpitrain.load(run, comm=solo, precision="float64")
    for call in calls[13:]:
        assert model.generate(call["prompts"][0], 12, temperature=0) == call["prompts"][0] + call["completions"][0]
    assert validation["valid_reward"] == np.mean([len(set(call["completions"][0])) for call in calls[13:]])


def test_a_sample_depends_on_neither_the_batch_nor_the_group(solo, prompts, tmp_path):
    calls = watched()
    rewarded.train(solo, prompts, tmp_path / "large", rewards=["watched"], steps=1)
    rewarded.train(solo, prompts, tmp_path / "small", rewards=["watched"], steps=1, batch_prompts=2, group_size=2)
    assert [call["completion_ids"][:2] for call in calls[:2]] == [call["completion_ids"] for call in calls[5:]]


@pytest.mark.parametrize("family", ["mistral", "t5"])
def test_a_prompt_that_is_computed_once_gives_the_same(solo, corpora, tmp_path, monkeypatch, family):
    def train(name):
        rows.clear()
        return rewarded.train(solo, data, tmp_path / name, family, {"precision": "float64"}, steps=2), sum(rows)

    def counting(self, batch):
        packed = collate(self, batch)
        rows.append(len(packed.encoder) + len(packed.decoder) if batch.columns else 0)  # not the planner's
        return packed

    data, rows, collate = rewarded.prepare(solo, corpora, tmp_path, family), [], Collator.collate
    monkeypatch.setattr(Collator, "collate", counting)
    once, fewer = train("once")
    monkeypatch.setattr(PolicyGradient, "repeats_prompts", False)
    each, more = train("each")
    assert fewer < 0.8 * more
    np.testing.assert_allclose(tiny.tensors(once, ""), tiny.tensors(each, ""), rtol=0, atol=1e-9)


def test_a_rare_reward_becomes_usual_and_evaluate_agrees(launch, solo, prompts, tmp_path):
    extend.reward("o")(lambda completions: [text.startswith("o") for text in completions])
    changes = {"rewards": ["o", "exact"], "steps": 12, "eval_every": 12, "lr": 0.05, "clip": 1, "max_new_tokens": 2}
    run = rewarded.train(solo, prompts, tmp_path / "run", group_size=16, **changes)
    means = [record["reward/o"] for record in tiny.records(run)]
    assert means[0] < 0.15 and means[-1] > 0.4
    flags = "--reward", "o", "--reward", "exact", "--temperature", 0, "--max-tokens", 2, "--precision", "float64"
    valid, out = prompts.with_name("valid-prompts.jsonl"), tmp_path / "out.jsonl"
    scores = commands.run_json("evaluate", run, "--prompts", valid, "--output", out, *flags)
    assert (
        scores["rewards"] == {"o": 1, "exact": 0} and scores["reward"] == tiny.records(run, "valid")[0]["valid_reward"]
    )
    assert [line["text"][0] for line in commands.json_lines(out.read_text())] == ["o"] * scores["prompts"]


def test_the_reference_outlives_the_run_that_it_came_from(solo, corpora, prompts, tmp_path):
    def train(name, **changes):
        return rewarded.train(solo, prompts, tmp_path / name, beta=0.5, max_new_tokens=3, **changes)

    base = tiny.train(solo, corpora, tmp_path / "base", "llama", steps=1)
    trunk = train("trunk", init=base, steps=1)
    shutil.rmtree(base)
    train("branch", branch=trunk, steps=2)
    shutil.rmtree(trunk)
    assert tiny.records(train("branch"))[-1]["kl"] > 0


@pytest.mark.parametrize("family", ["llama", "experts"])
def test_tied_groups_change_nothing(solo, prompts, tmp_path, family):
    extend.reward("same")(lambda completions: [0.1] * len(completions))
    records = tiny.records(rewarded.train(solo, prompts, tmp_path, family, rewards=["same"], steps=2))
    assert {(one["grad_norm"], one["tied_groups"], one["target_rows"]) for one in records} == {(0, 1, 0)}


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda: 1 / 0, r"raised ZeroDivisionError.*test_grpo.py, line \d+"),
        (lambda: [0, math.nan, 0], "returned nan"),
        (lambda: [0, 1], "must return a list of 3"),
        (lambda: 0.5, "must return a list of 3"),
    ],
)
def test_a_faulty_reward_is_named_with_its_prompt_and_loses_no_step(comm, prompts, common_path, result, message):
    data = comm.broadcast_object(prompts)
    extend.reward("odd")(lambda completions: list(map(len, map(set, completions))))
    whole = rewarded.train(comm, data, common_path / "whole", rewards=["odd"])
    late = next(examples_of(whole, 3))["documents"][0]["record"]
    sound = REWARDS.find("odd")
    extend.reward("odd")(lambda completions, id: result() if id[0] == late - 1 else sound(completions))
    with pytest.raises(MpitrainError, match=rf"reward 'odd' on the prompt '.+' \(prompt {late} of .*\) {message}"):
        rewarded.train(comm, data, common_path / "run", rewards=["odd"])
    assert saved_steps(common_path / "run") == [2]
    extend.reward("odd")(sound)
    rewarded.train(comm, data, common_path / "run", rewards=["odd"])
    np.testing.assert_array_equal(rewarded.curve(common_path / "run"), rewarded.curve(whole))


@pytest.mark.slow
def test_a_reward_that_hangs_ends_the_job(launch, prompts, tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import itertools, time\nfrom mpitrain import extend\ncalls = itertools.count()\n"
        "extend.reward('stuck')(lambda completions: time.sleep(600) if next(calls) == 5 else [0, 1, 2])\n"
    )
    changes = tiny.settings("llama", **rewarded.GRPO | {"rewards": "stuck", "save_every": 1, "timeout": 2})
    flags = tiny.as_flags({key: value for key, value in changes.items() if value is not None})
    words = "train", "--data", prompts, "--out", tmp_path / "run", "--extension", tmp_path / "stuck.py", *flags
    ended = launch.mpitrain(0, *words, "--precision", "float64", status=1)
    assert "busy with the reward 'stuck' on the prompt '" in ended.stderr and "raise train.timeout" in ended.stderr
    assert saved_steps(tmp_path / "run") == [1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": []}, "need a --reward: exact"),
        ({"rewards": ["absent"]}, "--extension FILE"),
        ({"rewards": ["number"]}, "no prompt got a reward from number"),
        ({"batch_tokens": 64}, "takes train.batch_prompts"),
        ({"loss": "cross-entropy"}, "suits --loss grpo"),
        ({"best_by": "loss", "eval_every": 1}, "best_by=reward"),
        ({"model.context": 16}, "prompts have up to"),
    ],
)
def test_what_cannot_work_is_refused(solo, prompts, tmp_path, changes, message):
    with pytest.raises(MpitrainError, match=message):
        rewarded.train(solo, prompts, tmp_path, **changes)
    assert not saved_steps(tmp_path)


def test_the_plan_counts_the_cache_and_the_time_of_sampling(launch, solo, prompts, tmp_path, monkeypatch):
    def planned(*flags, **changes):
        settings = tiny.settings("llama", **rewarded.GRPO | changes)
        given = tiny.as_flags({key: value for key, value in settings.items() if isinstance(value, int | float | str)})
        return commands.run_json("plan", "--data", prompts, "--cluster", "epyc", "--ranks-per-node", 1, *given, *flags)

    def counting(self, parents):
        held.append(self.sequences.cached * self.engine.model.decode_size.per_token * 4)
        select(self, parents)

    held, select = [], Decoder.select
    monkeypatch.setattr(Decoder, "select", counting)
    rewarded.train(solo, prompts, tmp_path, layout={"precision": "float32"}, steps=1, max_new_tokens=30)
    (long,), (short,) = (planned(max_new_tokens=tokens)["layouts"][:1] for tokens in (30, 10))
    assert max(held) < long["bytes"]["buffers"] < 3 * max(held)
    assert (
        long["seconds"]["data"] > 2 * short["seconds"]["data"] and long["seconds"]["data"] > long["seconds"]["compute"]
    )


def test_weights_that_overflow_end_the_run_with_advice(solo, prompts, tmp_path):
    with pytest.raises(MpitrainError, match=r"drawn from are not finite.*lower --lr"):
        rewarded.train(solo, prompts, tmp_path, "gpt2", {"precision": "float32"}, lr=1e30)


@pytest.mark.parametrize("split", ["training", "validation"])
def test_a_set_without_answers_is_refused_beside_one_that_has_them(solo, corpora, prompts, tmp_path, split):
    files = {"training": prompts.with_name("prompts.jsonl"), "validation": prompts.with_name("valid-prompts.jsonl")}
    files[split] = toys.write_lines(tmp_path / "bare.txt", ["the", "a"])
    options = {"prompts": files["training"], "valid_prompts": files["validation"], "vocab": corpora.text}
    data = [prompts, mpitrain.prepare(tmp_path / "bare.h5", comm=solo, **options)]
    with pytest.raises(MpitrainError, match=f"no prompt got a reward from chrf in the {split} set of .*bare.h5"):
        rewarded.train(solo, data, tmp_path / "run", steps=1, eval_every=1, max_new_tokens=2)


def test_a_run_resumes_at_a_step_in_which_no_reward_applies(solo, prompts, tmp_path):
    for steps, reward in (1, 1), (2, None):
        extend.reward("some")(lambda completions, reward=reward: [reward] * len(completions))
        rewarded.train(solo, prompts, tmp_path, rewards=["some"], steps=steps, max_new_tokens=2)
    assert [record["reward"] for record in tiny.records(tmp_path)] == [1, None]


def test_longer_samples_are_not_held_against_the_best_of_shorter_ones(solo, prompts, tmp_path):
    extend.reward("short")(lambda completion_ids: [-len(ids) for ids in completion_ids])
    for steps in 1, 2:
        rewarded.train(solo, prompts, tmp_path, rewards=["short"], steps=steps, eval_every=1, max_new_tokens=steps)
    assert open_checkpoint(tmp_path).progress["best"]["step"] == 2


def test_a_reward_needs_prompts(solo, corpora, tmp_path):
    with pytest.raises(InputError, match=r"train.rewards would have no effect: it needs --loss grpo"):
        tiny.train(solo, corpora, tmp_path, rewards=["chrf"])


def test_the_example_rewards_its_format(solo):
    extend.load(ROOT / "examples/reward.py")
    texts = ["12", "It is 12."]
    as_text, as_chat = ("?", {"messages": [{"role": "user", "content": "?"}]})
    for prompt in as_text, as_chat:
        short, long = rewards.Rewards(["short"], solo).of(PromptRecord(prompt, None, {}), "", texts, [[1], [1, 2, 3]])
        assert short > long


@pytest.mark.slow
@pytest.mark.parametrize("beta", [0, 0.5])
@pytest.mark.parametrize("name", ["gpt2", "bart"])
def test_the_loss_and_gradient_are_autograds(launch, solo, tmp_path, name, beta):
    """In the second step, where the model has left its reference."""
    from tests.huggingface import peer
    from tests.huggingface.ours import SILENT
    from tests.huggingface.peer import torch

    calls, temperature, ours = watched(), 0.7, {}
    base = peer.save_random(tmp_path / "base", name)
    lines = toys.write_lines(tmp_path / "prompts", peer.SOURCES[:4])
    corpus = Corpus(mpitrain.prepare(tmp_path / "prompts.h5", comm=solo, prompts=lines, vocab=base))

    class Keep:
        def on_step(self, run, metrics):
            ours.update({name: run.gradient(name) for name in run.names}, loss=metrics["loss"])

    settings = {
        "batch_prompts": 2,
        "group_size": 3,
        "max_new_tokens": 6,
        "sample_temperature": temperature,
        "beta": beta,
    }
    options = {"reward": "watched", "steps": 2, "save_every": 1, "lr": 0.003, "precision": "float64", "comm": solo}
    settings = {f"train.{key}": value for key, value in settings.items()}
    run = mpitrain.train(
        out=tmp_path / "run", data=corpus.path, init=base, settings=settings, callbacks=[Keep()], **options
    )
    commands.run("export", f"{run}@1", "--out", tmp_path / "policy")
    policy, reference = (peer.load(folder, torch.float64) for folder in (tmp_path / "policy", base))
    stored = {one.record.prompt: one.tokens for one in corpus.training_examples(0).prompts(np.arange(4))}

    def log_p(model, prompt, ids):
        first = [1, *corpus.vocabulary.target_start] if name == "bart" else prompt
        logits = peer.their_logits(model, prompt, [*first, *ids[:-1]])[-len(ids) :]
        return (logits / temperature).log_softmax(-1)[range(len(ids)), ids]

    def loss():
        terms = []
        for call in calls[2:]:
            scores = torch.tensor([len(set(text)) for text in call["completions"]], dtype=torch.float64)
            prompt = stored[call["prompts"][0]]
            for ids, advantage in zip(
                call["completion_ids"], (scores - scores.mean()) / (scores.std() + 1e-4), strict=True
            ):
                own = log_p(policy, prompt, ids)
                delta = log_p(reference, prompt, ids).detach() - own
                terms.append(-(own - own.detach()).exp() * advantage + beta * (delta.exp() - delta - 1))
        total = torch.cat(terms).mean()
        assert ours.pop("loss") == pytest.approx(total.item(), abs=1e-6)
        return total

    peer.replace_by_gradients_of(policy, loss)
    policy.save_pretrained(tmp_path / "policy")
    theirs = open_pretrained(solo, str(tmp_path / "policy"), SILENT)
    largest = max(np.abs(gradient).max() for gradient in ours.values())
    for key, parameter in Transformer(theirs.model).parameters.items():
        assert np.abs(ours[key] - theirs.read(parameter, parameter.box)).max() < 1e-6 * largest, key
