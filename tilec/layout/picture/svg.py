"""A picture as SVG. It has no style sheet, which would leak into a notebook or a page that holds it."""

from xml.etree.ElementTree import Element, SubElement, tostring

from tilec.layout.picture.model import PALETTE, Figure
from tilec.layout.picture.placement import FONT_SIZE, WIDEST_ROW, place

_FONTS = "'DejaVu Sans Mono', Menlo, Consolas, monospace"
_LABEL_STYLES = {
    "title": {"font-weight": "bold"},
    "note": {},
    "axis": {"text-anchor": "middle", "fill": "#666"},
    "cell": {"text-anchor": "middle"},
}


def svg_text(picture: Figure) -> str:
    return tostring(svg_element(picture), encoding="unicode") + "\n"


def svg_element(picture: Figure, widest_row: int = WIDEST_ROW) -> Element:
    sheet = place(picture, widest_row)
    size = {"width": str(sheet.width), "height": str(sheet.height)}
    root = Element("svg", size, xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {sheet.width} {sheet.height}")
    root.attrib |= {"role": "img", "font-family": _FONTS, "font-size": str(FONT_SIZE), "fill": "#111"}
    SubElement(root, "rect", size, fill="#fff")
    for colour, code in enumerate(PALETTE):
        boxes = [box for box in sheet.boxes if box.colour == colour]
        if outline := "".join(f"M{box.x} {box.y}h{box.width}v{box.height}h-{box.width}z" for box in boxes):
            SubElement(root, "path", d=outline, fill=f"#{code}", stroke="#fff")
    groups = {kind: SubElement(root, "g", style) for kind, style in _LABEL_STYLES.items()}
    for label in sheet.labels:
        # Viewers collapse runs of ordinary spaces, and the notes have columns.
        text = label.text.replace(" ", "\xa0") if "  " in label.text else label.text
        SubElement(groups[label.kind], "text", x=str(label.x), y=str(label.y)).text = text
    return root
