"""Finds the markers with which a chat template frames messages, as opposed to the words that it writes."""

import re

from utils.data.tokenizing.template import Template

# Nobody writes <|this|> in a sentence. <this> and [THIS] can be prose, so they count only outside it.
_BARRED = re.compile(r"<[|\uff5c][^\s<>]+>|<[^\s<>]+[|\uff5c]>")
_MARKER = re.compile(rf"{_BARRED.pattern}|<</?[A-Z]+>>|</?[A-Za-z_][\w:]*>|\[/?g?[A-Z][A-Z_]+\]")
_HTML = re.compile(r"</?(a|b|i|u|p|br|hr|em|li|ul|ol|h\d|div|span|strong|code|pre)>")
_NOT_PROSE = re.compile(rf'{_MARKER.pattern}|"\w+"')
_MOST_WORDS_BESIDE = 3


def find_markers(template: Template) -> dict[str, bool]:
    """In the order of their first use, each with whether it is special: left out of decoded replies."""
    markers: dict[str, bool] = {}
    for kind, text in template.trials():
        for piece in re.split(r"\n|Trial\w+", text):
            in_prose = len(re.findall(r"\w+", _NOT_PROSE.sub(" ", piece))) > _MOST_WORDS_BESIDE
            for marker in _MARKER.findall(piece):
                is_barred = bool(_BARRED.fullmatch(marker))
                if is_barred or not (in_prose or _is_markup(marker, kind, text)):
                    # Servers find reasoning and calls by their tags, and so must see those.
                    markers.setdefault(marker, is_barred or (kind == "plain" and "think" not in marker))
    return markers | ({"</think>": False} if "<think>" in markers else {})


def _is_markup(marker: str, kind: str, text: str) -> bool:
    """HTML, the XML of a list of tools, or the end of an element such as <function=name>."""
    has_attributes = marker.startswith("</") and re.search(f"<{re.escape(marker[2:-1])}[ =]", text)
    return bool(_HTML.fullmatch(marker) or has_attributes) or (kind == "tools" and marker.startswith("<"))
