"""Tells which columns or keys hold the text, and whether a table's row is a header."""

import re
from collections.abc import Sequence

ROLES = {
    "source": frozenset(["source", "src", "input", "original", "quelle", "quelltext", "ausgangstext"]),
    "target": frozenset(["target", "tgt", "trg", "reference", "ref", "translation", "output", "ziel", "zieltext"]),
    "text": frozenset(["text", "content", "document"]),
}
# Without `id` (Indonesian) and `no` (Norwegian), which more often number the rows.
LANGUAGES = frozenset(
    re.findall(
        r"\w+",
        """af am ar az be bg bn bs ca cs cy da de el en eo es et eu fa fi fr ga gl gu ha he hi hr hu hy ig
        is it iu ja ka kk km kn ko lt lv mk ml mn mr ms mt my nb ne nl nn pa pl ps pt ro ru si sk sl so sq
        sr sv sw ta te th tl tr uk ur uz vi xh yo zh zu ara ces cze deu dut eng fin fra fre ger hin ita jpn
        kor nld pol por ron rus spa swe tur ukr zho arabic bengali bulgarian catalan chinese croatian czech
        danish dutch english estonian finnish french german greek hausa hebrew hindi hungarian icelandic
        indonesian italian japanese korean latvian lithuanian norwegian persian polish portuguese romanian
        russian serbian slovak slovenian spanish swahili swedish tamil thai turkish ukrainian urdu
        vietnamese deutsch englisch französisch spanisch français anglais allemand español inglés alemán
        italiano português nederlands polski""",
    )
)
FILLERS = frozenset(["text", "sentence", "sentences", "segment", "string", "line", "lang", "language", "satz"])


def plain(name: str) -> str:
    """Case, padding, and the choice of space, hyphen or underscore make no other name."""
    return re.sub(r"[\s_-]+", "", name.strip().strip('"')).casefold()


def _words(name: str) -> set[str]:
    name = re.sub(r"^(\s*[a-z]{2,3})[-_]([A-Z]{2}|[A-Z][a-z]{3})\s*$", r"\1", name)  # en-US, deu_Latn
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return set(re.findall(r'[^\s_()"/:-]+', name.casefold()))


def _is(name: str, kind: frozenset[str]) -> bool:
    words = _words(name)
    return bool(words & kind) and words <= kind | FILLERS | LANGUAGES and not words & {"lang", "language"}


def named(names: Sequence[str], wanted: Sequence[str]) -> list[int] | None:
    """Where the wanted names stand, if each stands once."""
    spelled = [plain(name) for name in names]
    if all(spelled.count(plain(name)) == 1 for name in wanted):
        return [spelled.index(plain(name)) for name in wanted]
    return None


def by_role(names: Sequence[str], sides: Sequence[str]) -> list[int] | None:
    """Where the sides stand, if each is called what it is, once: `source`, `Target text` and the like."""
    found = [[index for index, name in enumerate(names) if _is(name, ROLES[side])] for side in sides]
    return [places[0] for places in found] if all(len(places) == 1 for places in found) else None


def labels(names: Sequence[str]) -> list[int]:
    """The cells that name a language or a side."""
    kinds = (LANGUAGES, ROLES["source"], ROLES["target"])
    return [index for index, name in enumerate(names) if any(_is(name, kind) for kind in kinds)]


def is_id(name: str) -> bool:
    """Whether it heads a column that numbers the rows."""
    return plain(name) in ("id", "idx", "uid", "#")


def source_and_target(header: Sequence[str]) -> list[int]:
    """By their roles where the header gives any, and otherwise its languages in order."""
    found = by_role(header, ("source", "target")) or labels(header)
    backwards = by_role(header, ["target"]) == found[:1] or by_role(header, ["source"]) == found[1:]
    return found[::-1] if backwards else found


def listed(names: Sequence[str], joint: str = " and ") -> str:
    """For a message. The `repr` of a name keeps its control characters from the terminal."""
    shown = [repr(name[:30]) for name in names[:8]]
    return joint.join([*shown, "more"] if names[8:] else shown)
