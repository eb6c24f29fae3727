"""What `prepare` says of the text that it keeps."""

import pytest

from mpitrain.data import losses, synthetic
from mpitrain.data.corpus import Corpus
from mpitrain.data.prepare import line_index, prepare
from mpitrain.data.vocabulary import Vocabulary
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


@pytest.mark.parametrize(("count", "lost", "flagged"), [(400, 200, 200), (40, 0, 40)])
def test_sides_that_fall_out_of_step_are_found(solo, tmp_path, count, lost, flagged):
    sources, targets = zip(*CLEAN[:count], strict=True)
    [note] = notes(solo, tmp_path, list(zip(sources, [*targets[:lost], *targets[lost + 1 :], "Ende."], strict=True)))
    assert f"out of step: {flagged}, such as" in note


@pytest.mark.parametrize("block", [7, 1000])
def test_an_example_below_a_title_and_header_has_its_own_line(solo, tmp_path, monkeypatch, block):
    monkeypatch.setattr(line_index, "BLOCK", block)
    path = write(tmp_path / "x.tsv", "Mine\n\nen\tde\nyes\tja\nsame\tsame\n")
    assert "x.tsv, line 5: 'same'" in prepared(solo, tmp_path, pairs=path).describe()["notes"][-1]


def test_validation_sentences_in_the_training_data_are_counted_on_any_number_of_ranks(comm, common_path, monkeypatch):
    monkeypatch.setattr(line_index, "BLOCK", 1024)
    valid = [("New.", "Neu."), (CLEAN[7][0], "Anders."), CLEAN[390]]
    files = comm.on_root(lambda: aligned(common_path, valid, "valid"))
    [note] = notes(comm, common_path, CLEAN + CLEAN[:9], valid_source=files["source"], valid_target=files["target"])
    assert "validation examples that are also in the training data: 2, such as" in note
    assert "valid.source, line 2" in note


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
    found = losses.kinds_of_loss(lossy_tokenizer(), ["a b", "", "a ž b", "ﬁx", "a  b", "a</s>b", "a < b"])
    kinds = [losses.UNKNOWN, losses.CHANGED, losses.RESPACED, losses.SPECIAL, losses.UNKNOWN]
    assert found == [[], [], *([kind] for kind in kinds)]


def test_unknown_tokens_are_counted_and_shown(solo, tmp_path):
    corpus = prepared(solo, tmp_path, **aligned(tmp_path, [("a", "b"), ("ab", "až")]), vocab=lossy_tokenizer())
    texts, share = corpus.describe()["notes"]
    assert "the vocabulary lacks: 1, such as" in texts
    assert texts.endswith("train.target, line 2: 'až', which becomes 'a<unk>'")
    assert share.endswith("1 of 14 (7.14%)")
    assert examples(corpus)[1] == ("ab", "a<unk>")


def test_a_learned_vocabularys_few_changes_are_counted(solo, tmp_path):
    vocabulary = prepared(solo, tmp_path, "first.h5", **made_up(tmp_path, 200), vocab_size=400).vocabulary
    found = notes(solo, tmp_path, [("a  b", "中文"), ("c▁d", "e")], vocab=vocabulary)
    assert [note.partition(": 1,")[0] for note in found] == [
        f"texts that {kind}" for kind in (losses.RESPACED, losses.CHANGED)
    ]


@pytest.mark.slow
def test_real_corpora_raise_only_true_alarms(solo, tmp_path, real_data):
    vocabulary = prepared(solo, tmp_path, "first.h5", **made_up(tmp_path, 200), vocab_size=400).vocabulary

    def kinds(**inputs):
        found = Corpus(prepare(solo, tmp_path / "x.h5", **inputs)).describe()["notes"]
        return sorted(note.partition(", such as")[0] for note in found)

    assert kinds(text=real_data / "shakespeare/input.txt", vocab_type="char", valid_fraction=0.1) == []
    files = {"source": real_data / "multi30k/train.en", "target": real_data / "multi30k/train.de"}
    true_alarms = ["texts of numbers or signs, with no words: 2", f"texts that {losses.RESPACED}: 45"]
    assert kinds(**files, vocab=vocabulary) == true_alarms
    shifted = write(tmp_path / "shifted", files["target"].read_bytes().partition(b"\n")[2] + b"Ende\n")
    assert any("out of step: 2" in kind for kind in kinds(**files | {"target": shifted}, vocab=vocabulary))
