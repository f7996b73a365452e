"""Users' and models' text, made safe to show."""

import unicodedata

OPEN, CLOSE = "⟦", "⟧"  # around scored tokens
# Control and format characters, surrogates and Unicode's own line breaks.
INVISIBLE = ("Cc", "Cf", "Cs", "Zl", "Zp")


def printable(text: str) -> str:
    """Escapes what would act on a terminal, or pass for one of our marks."""
    return "".join(
        ascii(c)[1:-1]
        if c in OPEN + CLOSE or (unicodedata.category(c) in INVISIBLE and c not in "\n\t")
        else c
        for c in text
    )


def listed(names: list[str], most: int) -> str:
    more = len(names) - most
    return ", ".join(names[:most]) + (f" and {more:,} more" if more > 0 else "")
