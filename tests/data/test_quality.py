"""What `prepare` says of the text that it keeps."""

import re

import pytest

from mpitrain.data import round_trip, synthetic
from mpitrain.data.corpus import Corpus
from mpitrain.data.prepare import line_index, prepare
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.errors import InputError
from tests.data.files import aligned, examples, made_up, prepared, write

CLEAN = synthetic.generate(400, seed=1)


def notes(comm, folder, pairs, **options):
    files = comm.on_root(lambda: aligned(folder, pairs))
    return prepared(comm, folder, **files, **options).describe()["notes"]


def test_clean_text_raises_no_alarm(solo, tmp_path):
    harmless = [("if a < b and c > d", "falls a < b und c > d"), ("In 2014.", "Im Jahr 2014."), ("{a}", "{ b }")]
    assert notes(solo, tmp_path, CLEAN + harmless) == []


@pytest.mark.parametrize(
    ("pair", "what", "place"),
    [
        (("Click here", 'Hier <a href="x">klicken</a>'), "texts that hold markup: 1", "train.target, line 401"),
        (('{"text": "a"}', "b"), "texts that hold JSON: 1", "train.source, line 401"),
        (("green", "grÃ¼n"), "texts that were once decoded wrongly: 1", "train.target, line 401"),
        (("green", "\x1b[32mgrün ist es"), "texts that hold terminal codes or zero bytes: 1", "'\\x1b[32m"),
        (("doc_00123", "17.5"), "texts of numbers or signs, with no words: 2", "train.source, line 401"),
        (("The same", "The same "), "targets that are a copy of their source: 1", "train.source, line 401"),
        (("x" * 300, "\x1b[2J"), "dropped, too long: 1", "and '\\x1b[2J'"),
    ],
    ids=range(7),
)
def test_what_is_not_language_is_counted_and_shown(solo, tmp_path, capsys, pair, what, place):
    [note] = notes(solo, tmp_path, [*CLEAN, pair])
    assert note.startswith(what)
    assert place in note
    assert note in capsys.readouterr().err
    assert notes(solo, tmp_path, [*CLEAN, pair]) == [note]
    assert f"{note}\n{tmp_path}/corpus.h5 is up to date" in capsys.readouterr().err


@pytest.mark.parametrize(("count", "lost", "lines"), [(400, 200, 1), (400, 230, 12), (40, 0, 1)])
def test_sides_that_fall_out_of_step_are_refused_with_the_line(solo, tmp_path, count, lost, lines):
    sources, targets = zip(*CLEAN[:count], strict=True)
    pairs = list(zip(sources, [*targets[:lost], *targets[lost + lines :], *["Ende."] * lines], strict=True))
    with pytest.raises(InputError, match=r"out of step .* --allow out-of-step") as refusal:
        notes(solo, tmp_path, pairs)
    assert int(re.search(r"train\.source, line (\d+)", str(refusal.value))[1]) == pytest.approx(lost + 1, abs=4)
    assert "out of step" in notes(solo, tmp_path, pairs, allow="out-of-step")[0]


def test_unrelated_lengths_are_refused_only_beside_pairs_that_go_together(solo, tmp_path):
    unrelated = [(source, target) for (source, _), (_, target) in zip(CLEAN, reversed(CLEAN), strict=True)]
    [note] = notes(solo, tmp_path, unrelated)
    assert "lengths are unrelated: 400" in note
    with pytest.raises(InputError, match="out of step in about 200 pairs"):
        notes(solo, tmp_path, CLEAN[:200] + unrelated[200:])


def test_what_the_model_holds_is_kept_and_a_large_loss_refused(solo, tmp_path):
    files = aligned(tmp_path, [*CLEAN[:9], ("x" * 300, "y"), ("x" * 301, "y")])
    with pytest.raises(InputError, match=r"% of the training source would be lost, in 2 .* line 10.* --max-length 256"):
        prepared(solo, tmp_path, **files)
    assert prepared(solo, tmp_path, **files, max_length=256).count("train") == 9
    assert prepared(solo, tmp_path, **files, context=302).longest == 302
    with pytest.raises(InputError, match="in 1 examples"):
        prepared(solo, tmp_path, **files, context=301)


@pytest.mark.parametrize("block", [7, 1000])
def test_an_example_below_a_title_and_header_has_its_own_line(solo, tmp_path, monkeypatch, block):
    monkeypatch.setattr(line_index, "BLOCK", block)
    path = write(tmp_path / "x.tsv", "Mine\n\nen\tde\nyes\tja\nsame\tsame\n")
    assert "x.tsv, line 5: 'same'" in prepared(solo, tmp_path, pairs=path).describe()["notes"][-1]


def test_validation_examples_leave_training_on_any_number_of_ranks(comm, common_path, monkeypatch):
    monkeypatch.setattr(line_index, "BLOCK", 1024)
    valid = [("New.", "Neu."), (CLEAN[7][0], "Anders."), CLEAN[390]]
    files = comm.on_root(lambda: aligned(common_path, valid, "valid"))
    [note] = notes(comm, common_path, CLEAN + CLEAN[:9], valid_source=files["source"], valid_target=files["target"])
    assert note.startswith(f"dropped, in validation: 3, such as {common_path}/train.source, line 8")
    kept = [pair for pair in CLEAN + CLEAN[:9] if pair not in (CLEAN[7], CLEAN[390])]
    assert examples(Corpus(common_path / "corpus.h5")) == kept


def test_a_long_validation_text_leaves_training(solo, tmp_path, monkeypatch):
    monkeypatch.setattr(line_index, "BLOCK", 256)
    texts = ["\n".join(side) for side in zip(*CLEAN[:30], strict=True)]
    files = [write(tmp_path / f"{number}.txt", text) for number, text in enumerate(texts)]
    corpus = prepared(solo, tmp_path, text=files, valid_text=files[1])
    assert (examples(corpus), examples(corpus, "valid")) == ([(texts[0],), ("",)], [(texts[1],)])


def lossy_tokenizer():
    tokenizers = pytest.importorskip("tokenizers")
    pieces = ["</s>", "<unk>", "▁", *"abcfix"]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram([(piece, -1.0) for piece in pieces], unk_id=1))
    tokenizer.normalizer = tokenizers.normalizers.Sequence(
        [tokenizers.normalizers.NFKC(), tokenizers.normalizers.Replace("  ", " ")]
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    tokenizer.add_special_tokens(pieces[:2])
    return Vocabulary.from_tokenizer_json(tokenizer.to_str(), 0, 0, [1])


def test_each_kind_of_loss_is_told_apart():
    found = round_trip.kinds_of_loss(lossy_tokenizer(), ["a b", "", "a ž b", "ﬁx", "a  b", "a</s>b", "a < b"])
    kinds = [round_trip.UNKNOWN, round_trip.CHANGED, round_trip.RESPACED, round_trip.SPECIAL, round_trip.UNKNOWN]
    assert found == [[], [], *([kind] for kind in kinds)]


def test_unknown_tokens_are_counted_and_shown(solo, tmp_path):
    options = aligned(tmp_path, [("a", "b"), ("ab", "až")]) | {"vocab": lossy_tokenizer()}
    with pytest.raises(InputError, match=r"20.0% of the training target's tokens would be unknown .* line 2"):
        prepared(solo, tmp_path, **options)
    corpus = prepared(solo, tmp_path, **options, allow="unknown-tokens")
    texts, share = corpus.describe()["notes"]
    assert "the vocabulary lacks: 1, such as" in texts
    assert texts.endswith("train.target, line 2: 'až', which becomes 'a<unk>'")
    assert share.endswith("1 of 10 (10.00%)")
    assert examples(corpus)[1] == ("ab", "a<unk>")


def test_a_learned_vocabularys_few_changes_are_counted(solo, tmp_path):
    vocabulary = prepared(solo, tmp_path, "first.h5", **made_up(tmp_path, 200), vocab_size=400).vocabulary
    found = notes(solo, tmp_path, [("a  b", "中文"), ("c▁d", "e")], vocab=vocabulary)
    assert [note.partition(": 1,")[0] for note in found] == [
        f"texts that {kind}" for kind in (round_trip.RESPACED, round_trip.CHANGED)
    ]


@pytest.mark.slow
def test_real_corpora_raise_only_true_alarms(solo, tmp_path, real_data):
    vocabulary = prepared(solo, tmp_path, "first.h5", **made_up(tmp_path, 200), vocab_size=400).vocabulary

    def kinds(**inputs):
        found = Corpus(prepare(solo, tmp_path / "x.h5", overwrite=True, **inputs)).describe()["notes"]
        return sorted(note.partition(", such as")[0] for note in found)

    assert kinds(text=real_data / "shakespeare/input.txt", vocab_type="char", valid_fraction=0.1) == []
    files = {"source": real_data / "multi30k/train.en", "target": real_data / "multi30k/train.de"}
    true_alarms = ["texts of numbers or signs, with no words: 2", f"texts that {round_trip.RESPACED}: 45"]
    assert kinds(**files, vocab=vocabulary) == true_alarms
    shifted = write(tmp_path / "shifted", files["target"].read_bytes().partition(b"\n")[2] + b"Ende\n")
    with pytest.raises(InputError, match="out of step in about 2"):
        kinds(**files | {"target": shifted}, vocab=vocabulary)
