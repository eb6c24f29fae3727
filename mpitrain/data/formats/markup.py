"""TMX, XLIFF, and WMT's test sets: SGML with one side a file, and the XML used since 2021, which holds both."""

import html
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any
from xml.etree import ElementTree

from mpitrain.data.formats import columns, limits
from mpitrain.data.formats.base import PAIR, Format, Record, Wanted
from mpitrain.data.formats.files import InputFile
from mpitrain.data.tally import Tally, excerpt
from mpitrain.errors import InputError

OPENING = re.compile(
    r"\s*<(\?xml|!doctype\s+(mteval|tmx)|(srcset|refset|tstset|mteval|dataset|tmx|xliff)[\s>])", re.IGNORECASE
)
SEGMENT_START = re.compile(r"<seg[\s/>]", re.IGNORECASE)
SEGMENT_TAG = re.compile(r"<seg(?:\s[^<>]*?)?(/?)>|</seg\s*>", re.IGNORECASE)
SYSTEM = re.compile(r"""<\w+\s[^<>]*\b(?:sysid|refid)\s*=\s*["']?([^"'\s>]+)""", re.IGNORECASE)
XML_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
NATIVE_CODE = ("bpt", "ept", "it", "ph", "ut", "x", "bx", "ex", "sc", "ec")
"""The elements of TMX and XLIFF that stand for the original document's formatting, not text."""
BREAK = re.compile(
    r"</?(\w+:)?(br|p|li|div|tr|td|tab|lb|linebreak)\b|\\(par|line|tab|n|t)\b|[\n\t]|&(nbsp|#10|#x0?a);"
    r"|^(x-|xlf:)?(lb|pb|br|tab|(line|page)?-?break|newline)$",
    re.IGNORECASE,
)
"""In a code's content or its type: it parts the words on its two sides."""
XLIFF_LANGUAGES = (("source-language", "srcLang"), ("target-language", "trgLang"))
UNTRANSLATED = ("new", "needs-translation", "initial")
ONE_SIDED = "segments left out for lack of a translation"


def find_markup(file: InputFile, wanted: Wanted) -> Format | None:
    if file.suffix not in (
        ".sgm",
        ".sgml",
        ".xml",
        ".tmx",
        ".xlf",
        ".xliff",
        ".sdlxliff",
        ".mqxliff",
    ) and not OPENING.match(file.head):
        return None
    found = re.search(r"<(?:\w+:)?([A-Za-z][\w.-]*)", re.sub(r"(?s)<!--.*?-->", "", file.head[:8192]))
    root = found[1].lower() if found else ""
    if not wanted.sentences and (wanted.role != "text" or not SEGMENT_START.search(file.head)):
        return None
    if root == "tmx":
        return Tmx(file.name, wanted)
    if root == "xliff":
        return Xliff(file.name, wanted)
    if root == "dataset":
        return WmtXml(file.name, wanted)
    if not SEGMENT_START.search(file.head):
        raise InputError(
            f"{file.name} has no <seg> elements, as TMX and WMT's files have"
            + (f": it is <{root[:30]}>, which mpitrain does not read." if root else ". If it is plain, name it .txt.")
        )
    if wanted.role == "pairs":
        raise InputError(f"{file.name} holds one side only: give it and its counterpart as source and target")
    return Sgml(file.name, wanted)


class Sgml(Format):
    """These files hold bare & and <, so no XML parser takes them."""

    has_columns = False
    description = "WMT's SGML"

    def read(self, file: InputFile, tally: Tally) -> Iterator[Record]:
        systems: set[str] = set()
        opened = 0
        parts: list[str] = []
        size = 0
        for number, line in enumerate(file.lines(limits.LINE_LIMIT), 1):
            if not opened:
                systems.update(SYSTEM.findall(line))
            if len(systems) > 1:
                problem = f"a second translation of the same text begins ({columns.listed(sorted(systems))})"
                raise self.refuse(number, f"{problem}. Keep one in the file.")
            start = 0
            for tag in SEGMENT_TAG.finditer(line):
                closes = tag[1] is None
                if closes and not opened:
                    raise self.refuse(number, "this </seg> closes nothing. Mend it, or fetch the file again.")
                if opened and not closes:
                    raise self._unclosed(opened)
                if closes or tag[1]:
                    text = "\n".join([*parts, line[start : tag.start()]]) if closes else ""
                    text = re.sub(r"&#?\w{1,30};", lambda entity: html.unescape(entity[0]), text)
                    yield self.record(self.wanted.sides, [text.strip()], opened or number, tally)
                opened = 0 if closes or tag[1] else number
                start = tag.end()
                parts = []
                size = 0
            if opened:
                parts.append(line[start:])
                size += len(line) - start + 1
            if size > limits.LINE_LIMIT or (not opened and SEGMENT_START.search(line, start)):
                raise self._unclosed(opened or number)
        if opened:
            raise self._unclosed(opened)

    def _unclosed(self, line: int) -> InputError:
        return self.refuse(line, "this <seg> is not closed. Add </seg>, or fetch the file again.")


def _elements(file: InputFile, tags: Collection[str], openings: Collection[str] = ()) -> Iterator[ElementTree.Element]:
    """Each whole element with one of `tags`, and the start of each with one of `openings`, without namespaces."""
    parser: Any = ElementTree.XMLPullParser(["start", "end"])
    parents: list[ElementTree.Element] = []
    number = 1
    values = 0
    characters = 0
    try:
        for text in file.texts():
            parser.feed(text.replace("\ufeff", ""))
            characters += len(text)
            for event, element in parser.read_events():
                if event == "start":
                    element.tag = element.tag.rpartition("}")[2]
                    parents.append(element)
                    values += 1
                    if len(parents) > limits.NESTING_LIMIT:
                        raise limits.too_deep(f"{file.name}, record {number}")
                    if element.tag in openings:
                        yield element
                elif parents.pop().tag in tags:
                    yield element
                    if parents:
                        parents[-1].remove(element)
                    number += 1
                    values = 0
                    characters = 0
            if values > limits.VALUE_LIMIT:
                raise limits.too_many_values(f"{file.name}, record {number}")
            if characters > limits.RECORD_LIMIT:
                raise limits.too_long(f"{file.name}, record {number}", limits.RECORD_LIMIT)
        parser.close()
    except ElementTree.ParseError as error:
        raise InputError(f"{file.name} is not well-formed XML: {error}. Mend it, or fetch it again.") from None


def _language(element: ElementTree.Element) -> str:
    return element.get(XML_LANGUAGE, element.get("lang", "")).lower().replace("_", "-")


def _in_language(elements: Sequence[ElementTree.Element], name: str) -> list[ElementTree.Element]:
    """The name en also finds en-US, unless there is a plain en."""
    name = name.lower().replace("_", "-")
    exact = [one for one in elements if _language(one) == name]
    return exact or [one for one in elements if _language(one).startswith(f"{name}-")]


class _Bilingual(Format):
    """A segment that lacks a side is no record, even if only the other is wanted, so that the sides stay aligned."""

    unit = "record"

    def _record(self, pair: Sequence[str | None], number: int, tally: Tally, whole: bool = True) -> Record:
        if whole and None in pair:
            tally.add(ONE_SIDED, f"{self.place(number)}: {excerpt(pair[0] or pair[-1] or '')}")
            return []
        texts = [pair[-1] if side == "target" else pair[0] for side in self.wanted.sides]
        return self.record(self.wanted.sides, texts, number, tally)

    def _text_of(self, segment: ElementTree.Element | None, number: int, tally: Tally) -> str | None:
        if segment is None:
            return None
        codes = [one for one in segment.iter() if one.tag in NATIVE_CODE]
        if codes:
            example = f"{self.place(number)}: {excerpt(''.join(segment.itertext()))}"
            tally.add("segments whose formatting codes were taken out", example)
        for code in codes:
            signs = [
                code.text or "",
                *(code.get(key, "") for key in ("type", "ctype", "subType", "equiv-text", "equiv")),
            ]
            code.text = "\n" if any(map(BREAK.search, signs)) else None
            del code[:]
        return "".join(segment.itertext()).strip()

    def _several_languages(self, languages: Collection[str]) -> InputError:
        listed = columns.listed(sorted(languages), ", ")
        return InputError(f"{self.name} has several languages to choose from ({listed}). {self.wanted.fix}.")


class Tmx(_Bilingual):
    description = "TMX"

    def read(self, file: InputFile, tally: Tally) -> Iterator[Record]:
        languages = list(self.wanted.columns or ())
        seen: set[str] = set()
        source = ""
        number = 0
        for element in _elements(file, ("header", "tu")):
            if element.tag == "header":
                source = element.get("srclang", "")
                continue
            number += 1
            variants = element.findall("tuv")
            if len(seen) < 100:
                seen.update(map(_language, variants))
            if not self.wanted.columns:
                languages = self._two_languages(languages, variants, element.get("srclang", source), seen)
            found = [_in_language(variants, language) for language in languages]
            if any(len(set(map(_language, side))) > 1 for side in found):
                raise self._several_languages(seen)
            if second := [side[1] for side in found if side[1:]]:
                example = f"{self.place(number)}: {excerpt(''.join(second[0].itertext()).strip())}"
                tally.add("segments with a second translation, which was left out", example)
            if found and all(found):
                self.description = f"TMX, from {columns.listed(languages, ' to ')}"
                self.column_names = [] if self.wanted.columns else [one.partition("-")[0] for one in languages]
            pair = [self._text_of(side[0].find("seg"), number, tally) if side else None for side in found]
            yield self._record(pair or [None], number, tally)
        if self.description == Tmx.description:
            listed = columns.listed(sorted(seen), ", ") or "none"
            raise InputError(f"{file.name} has no unit with the languages wanted (it has {listed}). {self.wanted.fix}.")

    def _two_languages(
        self, so_far: list[str], variants: list[ElementTree.Element], source: str, seen: set[str]
    ) -> list[str]:
        """The source language that the file declares, and its only other one."""
        if len(seen) > 2 or (len(seen) == 2 and self.wanted.role == "text"):
            raise self._several_languages(seen)
        if so_far or len(variants) < 2:
            return so_far
        sources = {_language(one) for one in _in_language(variants, source)}
        if len(sources) != 1 or len(seen) != 2:
            raise self._several_languages(seen)
        return [*sources, *(seen - sources)]


class Xliff(_Bilingual):
    """Versions 1.2 and 2."""

    description = "XLIFF"

    def read(self, file: InputFile, tally: Tally) -> Iterator[Record]:
        directions: set[tuple[str, ...]] = set()
        sides: list[str] | None = list(PAIR)
        number = 0
        for element in _elements(file, ("trans-unit", "segment", "unit"), openings=("xliff", "file")):
            if element.tag in ("xliff", "file"):
                found = [element.get(old, element.get(new, "")) for old, new in XLIFF_LANGUAGES]
                sides = self._sides(found, directions) if found[0] else sides
            elif element.tag != "unit":
                number += 1
                pair = [self._side(element, side, number, tally) for side in sides or ()]
                yield self._record(pair or [None], number, tally)
        if self.wanted.columns and not directions:
            raise InputError(f"{file.name} has no file in {columns.listed(self.wanted.columns)}. {self.wanted.fix}.")

    def _sides(self, languages: list[str], directions: set[tuple[str, ...]]) -> list[str] | None:
        """The elements that hold the wanted columns, unless this part of the file lacks one."""
        spelt = [f"{language.lower().replace('_', '-')}-" for language in languages]
        sides = []
        for name in self.wanted.columns or PAIR:
            named = name.lower().replace("_", "-")
            found = [
                side for side, one in zip(PAIR, spelt, strict=True) if named == side or one.startswith(f"{named}-")
            ]
            if len(found) != 1:
                return None
            sides += found
        directions.add(direction := tuple(languages[PAIR.index(side)] for side in sides))
        if len(directions) > 1:
            raise self._several_languages({language for one in directions for language in one})
        self.description = f"XLIFF, from {columns.listed(direction, ' to ')}"
        self.column_names = [] if self.wanted.columns else [one.partition("-")[0] for one in spelt]
        return sides

    def _side(self, unit: ElementTree.Element, side: str, number: int, tally: Tally) -> str | None:
        element = unit.find(side)
        if element is None or (side == "target" and element.get("state", unit.get("state")) in UNTRANSLATED):
            return None
        return self._text_of(element, number, tally) or None


class WmtXml(_Bilingual):
    description = "WMT's XML"

    def read(self, file: InputFile, tally: Tally) -> Iterator[Record]:
        """A file with one side only is held in memory, since until its end the other side may still come."""
        held: list[tuple[str | None, str | None]] = []
        present = [False, False]
        number = 0
        for pair in self._pairs(file, tally):
            present = [before or text is not None for before, text in zip(present, pair, strict=True)]
            held.append(pair)
            if all(present):
                for one in held:
                    number += 1
                    yield self._record(one, number, tally)
                held = []
        needed = [present[PAIR.index(side) if side in PAIR else 0] for side in self.wanted.sides]
        if not all(needed) or (self.wanted.columns and not all(present)):
            languages = f" in {columns.listed(self.wanted.columns)}" if self.wanted.columns else ""
            raise InputError(f"{file.name} has no {'<ref>' if present[0] else '<src>'} segments{languages}")
        for number, pair in enumerate(held, 1):
            yield self._record(pair, number, tally, whole=False)

    def _pairs(self, file: InputFile, tally: Tally) -> Iterator[tuple[str | None, str | None]]:
        """Each segment with its first reference. None stands for a side that it lacks."""
        languages: list[set[str]] = [set(), set()]
        for document in _elements(file, ["doc"]):
            place = f"{file.name}, document {document.get('id', '')[:60]!r}"
            sides = [document.findall("src"), document.findall("ref")]
            if named := self.wanted.columns:
                sides = [_in_language(sides[0] + sides[1], name) for name in (named[0], named[-1])]
            for seen, side in zip(languages, sides, strict=True):
                seen.update(map(_language, side))
                if len(seen) > 1:
                    raise self._several_languages(seen)
            self.description = f"WMT's XML, from {columns.listed([*languages[0], *languages[1]], ' to ')}"
            if sides[1][1:]:
                tally.add("documents with further references, which were left out", place)
            sources, targets = (_segments(side[0]) if side else [] for side in sides)
            source_ids = [key for key, _ in sources]
            if source_ids == [key for key, _ in targets]:
                yield from ((source, target) for (_, source), (_, target) in zip(sources, targets, strict=True))
                continue
            by_id = dict(targets)
            if sources and targets and (len(set(source_ids)) < len(sources) or len(by_id) < len(targets)):
                raise InputError(f"{place}: give its segments distinct ids")
            yield from ((text, by_id.get(key)) for key, text in sources)
            known = set(source_ids)
            yield from ((None, text) for key, text in targets if key not in known)


def _segments(side: ElementTree.Element) -> list[tuple[str | None, str]]:
    return [(seg.get("id"), "".join(seg.itertext()).strip()) for seg in side.iter("seg")]
