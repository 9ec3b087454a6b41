"""The page of `tilec explain --html`: its text and links as written, and then in a browser, if there is one."""

import json
import re
import shutil
import subprocess
from html import unescape
from html.parser import HTMLParser

import pytest

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
CLICKS = """<script>
const seen = {}, all = (query) => [...document.querySelectorAll(query)];
const marked = (pane) => all(`${pane} .marked`).map((line) => line.dataset.line ?? line.textContent);
const open = (view) => { location.hash = view; dispatchEvent(new Event("hashchange")); };
const line = (number) => document.querySelector(`#source [data-line="${number}"]`);
line(10).click();
open("ptx");
seen.ptx = marked(".current");
seen.count = line(10).dataset.count;
const box = document.querySelector(".current .marked").getBoundingClientRect();
seen.isInSight = box.top > 0 && box.bottom < innerHeight;
open("sass");
all(".current .listing > div").find((each) => each.textContent.includes("MUFU.EX2")).click();
seen.source = [marked("#source"), all("#source .caller").map((each) => each.dataset.line)];
seen.shown = all(".view").filter((view) => view.offsetHeight).map((view) => view.dataset.view);
paint(line(5));
seen.painted = [line(5).textContent, line(5).children.length > 0, document.title, all("img").length];
document.body.textContent = JSON.stringify(seen);
</script>"""


class Page(HTMLParser):
    """`lines` has the text and the links of each linked line, by view."""

    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.lines = set(), [], {}
        self._view, self._line = "source", None
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes
        named = dict(attributes)
        self._view, self._line = named.get("data-view", self._view), named.get("data-at")

    def handle_endtag(self, tag):
        self._line = None

    def handle_data(self, data):
        if self._line is not None:
            self.lines.setdefault(self._view, []).append((data, self._line.split()))

    def sources_of(self, view, mark):
        """For each line of the view that holds the mark, the text of the lines that it links to."""
        source = {numbers[0]: text.strip() for text, numbers in self.lines["source"]}
        return {tuple(source[number] for number in numbers) for text, numbers in self.lines[view] if mark in text}


@pytest.fixture(scope="module")
def page(explained):
    return Page(explained.page)


@pytest.mark.parametrize(
    "view, dot, power",
    [
        ("frontend", "tile.dot", "math.exp2"),
        ("nvvm", "wgmma.mma_async", "ex2"),
        ("llvm-ir", "wgmma.mma_async", "ex2"),
        ("ptx", "wgmma.mma_async", "ex2"),
        ("sass", "HGMMA.64x64", "MUFU.EX2"),
    ],
)
def test_each_stage_is_linked_to_the_source(page, view, dot, power):
    assert page.sources_of(view, dot) == {("total = tl.dot(x, y, total)",)}
    assert page.sources_of(view, power) == {("return tl.exp2(x)", "soft = soften(total)")}


def test_only_passes_that_change_something_have_a_listing(page, explained):
    [view] = (view for view in page.lines if view.endswith("-map-tensor-cores"))
    assert page.sources_of(view, "tile.mma") == {("total = tl.dot(x, y, total)",)}
    assert re.search(r'<div class="added"[^>]*> *%\w+ = tile.mma ', explained.page)
    assert not any("widen-offsets" in view for view in page.lines) and ">widen-offsets</option>" in explained.page


def test_layouts_are_drawn(explained):
    figures = dict(found := re.findall(r"<figure.*?<h2>(.*?)</h2>(.*?)</figure>", explained.page))
    accumulator = re.findall(r">([TW]\d+)</text>", figures["64x64 in registers: f32"])
    assert accumulator[:4] == ["T0", "T0", "T1", "T1"] and accumulator[-4:] == ["W0", "W1", "W2", "W3"]
    buffers = [figure for title, figure in found if title == "64x64 in shared memory: f16"]
    assert any(">112</text><text" in figure.partition(">144</text>")[0] for figure in buffers)


def test_source_text_stays_text(page, explained):
    assert explained.source[4].replace("\x1b", "\ufffd") in [text for text, _ in page.lines["source"]]
    assert not page.tags & {"img", "b", "u", "i"} and explained.page.count("<script") == 1
    assert "\x1b" not in explained.page and "not on the page" not in explained.page


def test_the_page_refers_to_no_other_file(page, explained):
    assert all(value.startswith("#") for name, value in page.attributes if name in ("href", "src"))
    assert "url(" not in explained.page and "default-src 'none'" in dict(reversed(page.attributes))["content"]


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_clicks_in_a_browser(explained, tmp_path):
    # The page's policy admits its own script alone, so it must admit this one too.
    text = explained.page.replace("script-src ", "script-src 'nonce-test' ", 1)
    (copy := tmp_path / "page.html").write_text(text + CLICKS.replace("<script>", '<script nonce="test">'), "utf-8")
    flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-background-networking", "--window-size=1400,800"]
    flags.append("--host-resolver-rules=MAP * ~NOTFOUND")
    command = [BROWSER, *flags, f"--user-data-dir={tmp_path}/profile", "--dump-dom", copy.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    seen = json.loads(unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))
    assert any("wgmma.mma_async" in line for line in seen["ptx"]) and not any("ex2" in line for line in seen["ptx"])
    assert int(seen["count"]) == len(seen["ptx"]) and seen["isInSight"]
    assert seen["source"] == [["5"], ["11"]] and seen["shown"] == ["sass"]
    assert seen["painted"] == [explained.source[4].replace("\x1b", "\ufffd"), True, "product: tilec explain", 0]
