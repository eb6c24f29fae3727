"""`translate`, `score`, `generate` and `evaluate`, called in this process."""

import gzip
import json
import os
import signal

import pytest

from mpitrain.api.outputs import Blocks
from mpitrain.cli import parse
from mpitrain.decode.sampling import Drawer
from mpitrain.decode.translator import Translator
from mpitrain.errors import InputError, StoppedEarly
from tests import tiny
from tests.decode.test_model import PROMPTS, REFERENCES, SOURCES

pytestmark = pytest.mark.usefixtures("launch")  # The commands take the whole world, so they run without mpiexec only.


@pytest.fixture
def command(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    tiny.write_pairs(tmp_path, "test", zip(SOURCES, REFERENCES, strict=True))

    def run(*words):
        capfd.readouterr()
        args = parse([*map(str, words), "--precision", "float64"])
        args.run(args)
        return capfd.readouterr()

    return run


def json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def test_translate_writes_lists_of_hypotheses(command, translator_run, translator):
    expected = translator.translate(SOURCES, nbest=2, max_tokens=4)
    words = "translate", translator_run, "--input", "test.en", "--nbest", 2, "--max-tokens", 4
    assert json_lines(command(*words, "--json").out) == [{"hypotheses": some} for some in expected]
    last = expected[-1][-1]
    assert (
        command(*words).out.splitlines()[11]
        == f"5 ||| {last['text']} ||| {last['logprob']:.6f} ||| {last['score']:.6f}"
    )


def test_score_reads_a_table_and_compresses_its_output(command, translator_run, translator, tmp_path):
    (tmp_path / "t.csv").write_text(
        "de;en\n" + "".join(f"{de};{en}\n" for en, de in zip(SOURCES, REFERENCES, strict=True))
    )
    command("score", translator_run, "--source", "t.csv", "--target", "t.csv", "--columns", "en,de", "--output", "o.gz")
    assert json_lines(gzip.decompress((tmp_path / "o.gz").read_bytes())) == translator.score(SOURCES, REFERENCES)


def test_generate_gives_one_result_for_each_prompt(command, language_model_run, language_model, tmp_path):
    prompts = [*PROMPTS, "A cat.\nThe"]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    expected = language_model.generate(prompts, 6, stop="e", truncate=True)
    words = "generate", language_model_run, "--max-tokens", 6, "--stop", "e", "--truncate"
    results = json_lines(command(*words, "--input", "in.jsonl", "--json").out)
    assert [prompt + result["text"] for prompt, result in zip(prompts, results, strict=True)] == expected
    assert {result["finish"] for result in results} == {"stop", "length"}
    assert command(*words, "--input", "in.jsonl").out.splitlines() == [text.replace("\n", "\\n") for text in expected]
    assert command(*words, "--prompt", prompts[0]).out == expected[0] + "\n"


def test_evaluate_says_what_it_scored(command, translator_run, translator, tmp_path):
    first = translator_run / "checkpoints" / "step-00000030.h5"
    words = "--source", "test.en", "--reference", "test.de", "--reference", "test.en", "--beam", 1, "--json"
    earlier = json.loads(command("evaluate", first, *words, "--output", "earlier.de").out)
    result = json.loads(command("evaluate", translator_run, *words, "--against", first).out)
    assert result.items() >= translator.evaluate(SOURCES, [REFERENCES, SOURCES], beam=1).items()
    assert (earlier["step"], result["step"], result["sentences"], result["search"]["beam"]) == (30, 60, 6, 1)
    assert result["against_chrf"] == earlier["chrf"]
    from_file = json.loads(command("evaluate", translator_run, *words, "--against", "earlier.de").out)
    assert from_file | {"against": None} == result | {"against": None}


def test_an_output_is_as_private_as_its_input(command, translator_run, tmp_path):
    (tmp_path / "test.en").chmod(0o600)
    command("translate", translator_run, "--input", "test.en", "--output", "a", "--max-tokens", 1)
    command("evaluate", translator_run, "--source", "test.de", "--reference", "test.en", "--output", "b", "--beam", 1)
    assert [(tmp_path / name).stat().st_mode & 0o077 for name in "ab"] == [0, 0]


def test_bits_per_byte_count_the_bytes_of_the_text(command, language_model_run, tmp_path):
    (tmp_path / "text").write_text("The dog.\n")
    found = json.loads(command("evaluate", language_model_run, "--text", "text", "--json").out)
    assert 2 ** found["bits_per_byte"] == pytest.approx(found["perplexity"])  # Each character is a byte and a token.


@pytest.fixture
def stop_after_each_block(monkeypatch):
    add = Blocks.add

    def add_and_warn(*arguments):
        add(*arguments)
        os.kill(os.getpid(), signal.SIGUSR1)

    monkeypatch.setattr(Translator, "block", 2)
    monkeypatch.setattr(Blocks, "add", add_and_warn)


@pytest.mark.usefixtures("stop_after_each_block")
def test_a_stopped_translation_continues(command, translator_run, translator, tmp_path):
    words = "translate", translator_run, "--input", "test.en", "--output", "out", "--top-k", 9, "--max-tokens", 3
    for line in (2, 4):
        with pytest.raises(StoppedEarly, match=f"stopped by SIGUSR1 after line {line} of 6"):
            command(*words)
        assert not (tmp_path / "out").exists()
    said = command(*words).err
    assert "Continuing after line 4" in said
    assert "6 of 6 line(s), first line 1, had their translation cut" in said
    assert (tmp_path / "out").read_text().splitlines() == translator.translate(SOURCES, top_k=9, max_tokens=3)
    assert sorted(os.listdir(tmp_path)) == ["out", "test.de", "test.en"]


@pytest.mark.usefixtures("stop_after_each_block")
@pytest.mark.parametrize("change", ["input", "model", "settings"])
def test_a_changed_job_starts_anew_and_leaves_the_other(command, translator_run, tmp_path, change, capfd):
    def stopped_after(model=translator_run, source="test.en", beam=1):
        with pytest.raises(StoppedEarly) as stop:
            command("translate", model, "--input", source, "--output", "out", "--beam", beam, "--max-tokens", 2)
        return str(stop.value).split()[5]

    changes = {"input": {"source": "test.de"}, "settings": {"beam": 2}}
    changes["model"] = {"model": translator_run / "checkpoints" / "step-00000030.h5"}
    assert stopped_after() == stopped_after(**changes[change]) == "2"
    assert "has another input, model or settings" in capfd.readouterr().err
    assert stopped_after() == "4"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("translate RUN --input test.en --input test.de", "--input"),
        ("translate RUN --input test.en --time-limit 5", "needs files for input and output"),
        ("translate RUN --input test.en --best --average 2", "--average"),
        ("score RUN --source test.en --target test.de --output test.de", "would overwrite the input"),
        ("translate RUN --input test.* --output test.de", "would overwrite the input"),
        ("translate RUN --input test.en --output CHECKPOINT", "would overwrite"),
        ("evaluate RUN --source test.en --reference *.de --output test.de", "would overwrite the input"),
        ("translate RUN@7 --input test.en", "no checkpoint of step 7; the steps that it keeps are: 30, 60"),
        ("translate RUN@30 --input test.en --last", "--last needs a run folder"),
        ("translate RUN --input test.en --target-lang de", "has no language codes"),
        ("score RUN --source test.en --chat test.de", "give --source and --target, or --chat"),
        ("evaluate RUN --source test.en --reference test.de --against short", "has 6 lines, but short has 1"),
        ("score RUN --source test.en --target short --output out", "short"),
    ],
)
def test_bad_input_is_refused_before_any_output(command, translator_run, tmp_path, words, message):
    (tmp_path / "short").write_text("Hallo\n")
    with pytest.raises(InputError, match=message):
        words = words.replace("CHECKPOINT", "RUN/checkpoints/step-00000060.h5")
        command(*(word.replace("RUN", str(translator_run)) for word in words.split()))
    assert sorted(os.listdir(tmp_path)) == ["short", "test.de", "test.en"]


def test_a_signal_stops_an_answer_that_does_not_end(command, language_model_run, tmp_path, monkeypatch):
    def endless(self, sample, token, logprob):
        sample.tokens.append(1)
        drawn.append(1)
        if len(drawn) == 3:
            os.kill(os.getpid(), signal.SIGUSR1)
        if len(drawn) == 500:
            sample.finish = "length"

    drawn = []
    monkeypatch.setattr(Drawer, "extend", endless)
    (tmp_path / "prompts").write_text("A\n")
    with pytest.raises(StoppedEarly):
        command("generate", language_model_run, "--input", tmp_path / "prompts", "--output", tmp_path / "out")
    assert len(drawn) == 64
