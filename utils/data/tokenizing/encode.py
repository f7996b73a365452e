"""From text, and the places of the replies in it, to tokens and their loss masks."""

import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Span = tuple[int, int]
Example = tuple[np.ndarray, np.ndarray]  # tokens and their loss mask


@dataclass(frozen=True)
class Passage:
    text: str
    replies: Sequence[Span] | None  # the characters that are scored; None for all
    templated: bool  # a chat template has written the begin and end tokens
    is_document: bool = False  # plain text, which can be cut anywhere


def begin_tokens(tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """What the tokenizer puts before any text. That it has a bos_token does not mean that it does."""
    plain, framed = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    return next((framed[:n] for n in range(len(framed)) if framed[n : n + len(plain)] == plain), [])


class Encoder:
    """Tokenizes each passage whole, as at inference. A token that holds any part of a reply is scored."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", end_token_id: int) -> None:
        self._tokenizer = tokenizer
        self._begin = begin_tokens(tokenizer)
        self._end = end_token_id
        self._backend: Any = _bare_backend(tokenizer) if hasattr(tokenizer, "backend_tokenizer") else None

    def encode(self, passages: Sequence[Passage]) -> Iterator[Example]:
        """The call does the work that needs no Python, and can run in a thread. Iterating does the rest."""
        found = self._by_offsets(passages) if self._backend else self._by_prefixes(passages)
        return (self._example(passage, *tokens) for passage, tokens in zip(passages, found, strict=True))

    def consecutive(self, tokens: np.ndarray, limit: int) -> list[Example]:
        """A long text as examples that score each of its tokens once.

        Nothing predicts an example's first token. So each starts with the begin token, if the model has one,
        and else with the last token of the example before.
        """
        begin = self._begin if len(self._begin) < limit else []
        lead, examples = len(begin) or 1, []
        for start in range(lead, len(tokens), limit - lead):
            piece = tokens[start - lead : start - lead + limit].copy()
            piece[: len(begin)] = begin
            examples.append((piece, np.arange(len(piece)) >= lead))
        return examples

    def _example(self, passage: Passage, ids: list[int], spans: list[Span]) -> Example:
        begin, end = [], []
        if not passage.templated:
            begin = [] if ids[: len(self._begin)] == self._begin else self._begin
            end = [] if ids[-1:] == [self._end] else [self._end]
        tokens = np.array(begin + ids + end, dtype=np.int32)
        loss_mask = np.full(len(tokens), passage.replies is None)
        for first, last in spans:
            loss_mask[len(begin) + first : len(begin) + last] = True
        loss_mask[len(tokens) - len(end) :] = True
        loss_mask[:1] = False
        return tokens, loss_mask

    def _by_offsets(self, passages: Sequence[Passage]) -> Iterator[tuple[list[int], list[Span]]]:
        # The tokenizer's own offsets double its time.
        if any(passage.replies for passage in passages) and self._token_bytes is None:
            encodings = self._backend.encode_batch([p.text for p in passages], add_special_tokens=False)
            return map(_with_spans, passages, encodings)
        encodings = self._backend.encode_batch_fast([p.text for p in passages], add_special_tokens=False)
        return map(self._by_bytes, passages, (encoding.ids for encoding in encodings))

    @cached_property
    def _token_bytes(self) -> np.ndarray | None:
        return _token_bytes(self._backend)

    def _by_bytes(self, passage: Passage, ids: list[int]) -> tuple[list[int], list[Span]]:
        text = passage.text
        if not passage.replies or self._token_bytes is None:
            return ids, []
        ends = self._token_bytes[ids].cumsum().tolist()
        if ends[-1:] != [len(text.encode())] or not unicodedata.is_normalized("NFC", text):
            return _with_spans(passage, self._backend.encode(text, add_special_tokens=False))
        spans = passage.replies
        if not text.isascii():
            spans = [(len(text[:start].encode()), len(text[:end].encode())) for start, end in spans]
        return ids, [(bisect_right(ends, start), bisect_left(ends, end) + 1) for start, end in spans]

    def _by_prefixes(self, passages: Sequence[Passage]) -> Iterator[tuple[list[int], list[Span]]]:
        """For tokenizers written in Python, which give no offsets."""

        def encode(text: str) -> list[int]:
            return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)

        def shared(ids: list[int], text: str) -> int:
            prefix = encode(text)
            pairs = enumerate(zip(ids, prefix, strict=False))
            return next((n for n, (ours, theirs) in pairs if ours != theirs), len(prefix))

        for passage in passages:
            text, ids = passage.text, encode(passage.text)
            yield ids, [(shared(ids, text[:a]), shared(ids, text[:b])) for a, b in passage.replies or ()]


def _bare_backend(tokenizer: "PreTrainedTokenizerBase") -> Any:
    """A copy with nothing that cuts or pads, and no post-processor to trim spaces from the offsets."""
    from tokenizers import Tokenizer

    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.no_truncation()
    backend.no_padding()
    backend.post_processor = None
    return backend


def _token_bytes(backend: Any) -> np.ndarray | None:
    """How many bytes of the text each token stands for, where the tokenizer's tokens are just its bytes."""
    from tokenizers import decoders, normalizers

    added = backend.get_added_tokens_decoder()
    keeps_text = backend.normalizer is None or isinstance(backend.normalizer, normalizers.NFC)
    eats_spaces = any(token.lstrip or token.rstrip for token in added.values())
    if eats_spaces or not (keeps_text and isinstance(backend.decoder, decoders.ByteLevel)):
        return None
    sizes = {number: len(token) for token, number in backend.get_vocab().items()}
    sizes |= {number: len(token.content.encode()) for number, token in added.items()}
    return np.array([sizes.get(number, 0) for number in range(max(sizes) + 1)])


def _with_spans(passage: Passage, encoding: Any) -> tuple[list[int], list[Span]]:
    return encoding.ids, [_overlapping(encoding, *span) for span in passage.replies or ()]


def _overlapping(encoding: Any, start: int, end: int) -> Span:
    tokens = range(len(encoding))
    first = bisect_right(tokens, start, key=lambda token: encoding.token_to_chars(token)[1])
    return first, bisect_left(tokens, end, lo=first, key=lambda token: encoding.token_to_chars(token)[0])
