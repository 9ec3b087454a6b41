"""A report as one page of HTML that needs no other file. It is built as a tree, so text cannot turn into markup."""

import base64
import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable
from importlib import resources
from xml.etree.ElementTree import Element, SubElement, tostring

from tilec.explain.listings import Line, Place, places_of
from tilec.explain.report import FRONTEND, Report
from tilec.explain.sources import source_lines
from tilec.explain.tables import Table, place_name, tables_of
from tilec.layout.picture.model import COLOURS, PALETTE
from tilec.layout.picture.svg import svg_element
from tilec.text import printable

MAX_LISTED_LINES = 20_000
MAX_DRAWN_LAYOUTS = 48
_DEEPEST_HANG = 24
_PANE_PIXELS = 760
_NAMES = re.compile(r"%[^\s,:()]+|(?<=#registers)\d+|(?<=#shared)\d+")
_LOCATIONS_AND_HISTORY = re.compile(r'^#loc.*\n| loc\(.*|tile\.passes = "[^"]*"(, )?', re.MULTILINE)


def page_of(report: Report, measured: Iterable[Table] = ()) -> str:
    return "<!DOCTYPE html>\n" + tostring(_Page(report, measured).build(), encoding="unicode", method="html") + "\n"


def _add(parent: Element, tag: str, text: str = "", style: str = "", **attributes: str) -> Element:
    """`style` is the class, and an attribute such as `data_at` is `data-at`."""
    named = {name.replace("_", "-"): printable(value) for name, value in attributes.items()}
    element = SubElement(parent, tag, named | ({"class": style} if style else {}))
    element.text = printable(text)
    return element


def _asset(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


class _Page:
    def __init__(self, report: Report, measured: Iterable[Table]) -> None:
        self._report, self._tables = report, [*measured, *tables_of(report)]
        self._listings = report.listings()
        outermost_first = (place for _, lines in self._listings for line in lines for place in reversed(line.places))
        self._sources = source_lines(dict.fromkeys(outermost_first))
        shown = ((file, line) for file, lines in self._sources.items() for line in lines)
        self._numbers = {place: str(number) for number, place in enumerate(shown)}

    def build(self) -> Element:
        compiled, script = self._report.compiled, _asset("page.js")
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        root = Element("html", lang="en")
        head, body = SubElement(root, "head"), SubElement(root, "body")
        _add(head, "meta", charset="utf-8")
        policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'"
        _add(head, "meta", http_equiv="Content-Security-Policy", content=policy)
        _add(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
        _add(head, "title", f"{compiled.name}: tilec explain")
        SubElement(head, "style").text = _asset("page.css")
        header = _add(body, "header")
        _add(_add(header, "h1", compiled.name), "small", compiled.options.target)
        _add(header, "code", self._report.signature)
        main = _add(body, "main")
        self._add_source(_add(main, "section", id="source", aria_label="Source"))
        self._add_views(_add(main, "section", id="views"))
        SubElement(body, "script").text = script
        return root

    def _link(self, element: Element, places: Iterable[Place]) -> Element:
        if numbers := dict.fromkeys(self._numbers[place] for place in places if place in self._numbers):
            element.set("data-at", " ".join(numbers))
        return element

    def _add_source(self, pane: Element) -> None:
        for file, lines in self._sources.items():
            _add(pane, "h2", os.path.basename(file))
            listing = _add(pane, "div", style="listing", data_language="python")
            for number, text in lines.items():
                style = "" if number - 1 in lines or not len(listing) else "apart"
                shown = text.expandtabs(4)
                line = _add(listing, "div", shown, style, data_line=str(number), tabindex="0")
                line.set("style", f"--hang:{min(len(shown) - len(shown.lstrip()), _DEEPEST_HANG) + 4}ch")
                self._link(line, [(file, number)])

    def _add_views(self, pane: Element) -> None:
        bar, views = _add(pane, "nav"), _add(pane, "div", id="shown")

        def add_view(name: str, has_tab: bool = True) -> Element:
            key = name.lower().replace(" ", "-")
            if has_tab:
                _add(bar, "a", name, href=f"#{key}")
            return _add(views, "div", style="view", data_view=key)

        self._add_summary(add_view("Summary"))
        self._add_layouts(add_view("Layouts"))
        *passes, lowered = self._listings[:-3]
        _add(bar, "a", "Tile IR", href=f"#{FRONTEND}", id="tile-tab")
        chooser = _add(bar, "select", id="passes", aria_label="The tile IR after a pass")
        contents = [_NAMES.sub("", _LOCATIONS_AND_HISTORY.sub("", text)) for _, text in self._report.after_passes]
        before = None
        for number, (name, lines) in enumerate(passes):
            key = f"{number}-{name}" if number else name
            forms = [_NAMES.sub("", line.text).strip() for line in lines]
            if number and contents[number] == contents[number - 1]:
                _add(chooser, "option", name, disabled="", title="It changes nothing")
                continue
            _add(chooser, "option", name, value=key)
            self._add_listing(add_view(key, has_tab=False), lines, _added(before or forms, forms))
            before = forms
        for name, lines in [("NVVM", lowered[1]), *self._listings[-3:]]:
            self._add_listing(add_view(name), lines, set())
        _add(bar, "span", id="status", aria_live="polite")
        _add(bar, "button", "↑", id="previous", title="The previous run of marked lines (p)")
        _add(bar, "button", "↓", id="next", title="The next run of marked lines (n)")

    def _add_listing(self, view: Element, lines: list[Line], added: set[int]) -> None:
        listing = _add(view, "div", style="listing", data_language="ir")
        for index, line in enumerate(lines[:MAX_LISTED_LINES]):
            self._link(_add(listing, "div", line.text, "added" * (index in added)), line.places)
        if len(lines) > MAX_LISTED_LINES:
            _add(view, "p", f"{len(lines) - MAX_LISTED_LINES:,} more lines are left out; tilec-opt prints them all.")

    def _add_summary(self, view: Element) -> None:
        for table in self._tables:
            _add(view, "h2", table.title)
            if table.title == "Shared memory":
                self._add_memory_map(_add(view, "div", style="memory"))
            self._add_table(_add(view, "table"), table)

    def _add_table(self, element: Element, table: Table) -> None:
        has_places = any(row.places for row in table.rows)
        if table.columns:
            head = _add(element, "tr")
            for index, name in enumerate(("source",) * has_places + table.columns, -has_places):
                _add(head, "th", name, "number" * (0 <= index < table.numeric_columns))
        for row in table.rows:
            line = self._link(_add(element, "tr"), row.places)
            if has_places:
                _add(line, "td", place_name(row.places), "place")
            for index, text in enumerate(row.cells):
                _add(line, "td", text, "number" * (index < table.numeric_columns))

    def _add_memory_map(self, chart: Element) -> None:
        """Buffers that share bytes go in different rows."""
        total, rows = self._report.compiled.shared_bytes, list[Element]()
        ends: list[int] = []
        for index, buffer in enumerate(self._report.buffers):
            free = next((row for row, end in enumerate(ends) if end <= buffer.offset), len(ends))
            if free == len(ends):
                rows.append(_add(chart, "div"))
            ends[free : free + 1] = [buffer.end]
            bar = self._link(_add(rows[free], "div", buffer.purpose, title=buffer.purpose), places_of(buffer.location))
            extent = f"left:{buffer.offset / total:.2%};width:{buffer.bytes / total:.2%}"
            bar.set("style", f"{extent};background:#{PALETTE[index % COLOURS]}")

    def _add_layouts(self, view: Element) -> None:
        layouts = self._report.layouts
        for used in layouts[:MAX_DRAWN_LAYOUTS]:
            places = [place for location in used.locations for place in places_of(location)]
            figure = self._link(_add(view, "figure"), places)
            in_kernel = sorted({places_of(location)[-1][1] for location in used.locations})
            caption = _add(figure, "figcaption")
            _add(caption, "h2", used.heading)
            _add(caption, "span", f"line{'s' * (len(in_kernel) > 1)} {', '.join(map(str, in_kernel))}", "place")
            figure.append(svg_element(used.picture(), _PANE_PIXELS))
        if len(layouts) > MAX_DRAWN_LAYOUTS:
            _add(view, "p", f"{len(layouts) - MAX_DRAWN_LAYOUTS} more layouts are left out.")
        if not layouts:
            _add(view, "p", "No tile of this kernel needs a layout.")


def _added(before: list[str], after: list[str]) -> set[int]:
    """The indices of the lines that have no twin before. Moved lines have one."""
    unmatched, added = Counter(before), set()
    for index, form in enumerate(after):
        unmatched[form] -= 1
        if unmatched[form] < 0:
            added.add(index)
    return added
