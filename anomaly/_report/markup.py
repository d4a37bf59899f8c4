"""Builds HTML and SVG as a tree, so that no text can be mistaken for markup."""

from xml.etree.ElementTree import Element, tostring

from .wording import printable

Child = Element | str | None


def tag(name: str, /, *children: Child, **attributes: str | float) -> Element:
    """`tag("p.note", "text", aria_label="x")` is <p class="anomaly-note" aria-label="x">text</p>.

    Classes get a prefix, so that a notebook's own rules for ".note" do not apply.
    """
    name, *classes = name.split(".")
    element = Element(name)
    if classes:
        element.set("class", " ".join(f"anomaly-{each}" for each in classes))
    for key, value in attributes.items():
        text = printable(value) if isinstance(value, str) else f"{value:.1f}"
        element.set(key.replace("_", "-"), text)
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + printable(child)
        elif child:
            element.text = (element.text or "") + printable(child)
    return element


def serialize(element: Element) -> str:
    """ASCII, which survives any pipe and any guess at its encoding."""
    markup = tostring(element, encoding="unicode", method="html")
    return markup.encode("ascii", "xmlcharrefreplace").decode()
