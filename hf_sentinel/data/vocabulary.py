"""Reduces a tokenizer to what reports need, in a form that works without importing transformers."""

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from hf_sentinel.data.columns import IGNORED

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerBase

MAX_TEXT_BYTES = 2 << 20
"""This limits one sequence. A tokenizer needs some 200 bytes of memory for each byte of text that it works on."""
_LONG_TEXT_BYTES = MAX_TEXT_BYTES // 8
_TEXTS_AT_ONCE = 256
"""An encoding takes far more memory than its ids, so few are alive at a time."""
_one_long_text = threading.Lock()


class TooMuchText(Exception):
    def __init__(self, row: int, excess: str = f"is longer than {MAX_TEXT_BYTES >> 20} MB") -> None:
        self.row, self.excess = row, excess


def find_tokenizer(*holders: object) -> "PreTrainedTokenizerBase | None":
    """Return the first tokenizer among these objects, or inside a processor or collator among them."""
    for holder in holders:
        for _ in range(4):
            if holder is None or hasattr(holder, "convert_ids_to_tokens"):
                break
            inner = (getattr(holder, name, None) for name in ("tokenizer", "processor", "data_collator"))
            holder = next((value for value in inner if value is not None), None)
        if hasattr(holder, "convert_ids_to_tokens"):
            return holder
    return None


def serialised(tokenizer: "PreTrainedTokenizerBase") -> str:
    """Return a tokenizer in the format of the `tokenizers` library. A slow tokenizer keeps only its vocabulary."""
    from tokenizers import Tokenizer, models

    backend = getattr(tokenizer, "backend_tokenizer", None)
    return (backend or Tokenizer(models.WordLevel(tokenizer.get_vocab(), unk_token=""))).to_str()


def encodable(text: str) -> str:
    """Replace halves of surrogate pairs, which JSON allows and tokenizers refuse."""
    return text if text.isascii() else text.encode(errors="replace").decode()


class ChatMarkup(Struct, frozen=True):
    """Holds what a tokenizer needs to render a conversation."""

    templates: dict[str, str] = {}
    """Each template has a name. Most tokenizers have only "default"."""
    special_tokens: dict[str, str] = {}

    @classmethod
    def of(cls, tokenizer: "PreTrainedTokenizerBase") -> "ChatMarkup":
        own = tokenizer.chat_template or {}
        named = {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
        return cls({"default": own} if isinstance(own, str) else dict(own), named)


class Vocabulary:
    """Encodes and decodes text. The tokenizer is loaded on first use, since a clean dataset needs no text."""

    def __init__(self, load: Callable[[], str], chat: ChatMarkup | None = None) -> None:
        self._load, self.chat = load, chat or ChatMarkup()

    def __reduce__(self) -> tuple[object, ...]:
        """Send the tokenizer itself, since another machine may not have its file."""
        return Vocabulary, (partial(str, self._load()), self.chat)

    @classmethod
    def of(cls, tokenizer: "PreTrainedTokenizerBase") -> "Vocabulary":
        return cls(lambda: serialised(tokenizer), ChatMarkup.of(tokenizer))

    @classmethod
    def at(cls, path: Path, chat: ChatMarkup | None = None) -> "Vocabulary":
        return cls(lambda: path.read_text(encoding="utf-8"), chat)

    @cached_property
    def backend(self) -> "Tokenizer":
        from tokenizers import Tokenizer

        backend = Tokenizer.from_str(self._load())
        backend.no_padding()
        backend.no_truncation()
        return backend

    def encoded(self, rows: Sequence[Sequence[str]], special_tokens: bool = True) -> list[list[list[int]]]:
        """Return the ids of each text of each row. Long texts take turns, so that more cores need no more memory."""
        texts = [encodable(text) for row in rows for text in row]
        sizes = [len(text if text.isascii() else text.encode()) for text in texts]
        if max(sizes, default=0) > MAX_TEXT_BYTES:
            owners = [index for index, row in enumerate(rows) for _ in row]
            raise TooMuchText(next(owner for owner, size in zip(owners, sizes) if size > MAX_TEXT_BYTES))
        ids: list[list[int]] = []
        for long, run in groupby(zip(texts, sizes), lambda item: item[1] > _LONG_TEXT_BYTES):
            while batch := [text for text, _ in islice(run, 1 if long else _TEXTS_AT_ONCE)]:
                with _one_long_text if long else nullcontext():
                    ids += [one.ids for one in self.backend.encode_batch_fast(batch, add_special_tokens=special_tokens)]
        in_order = iter(ids)
        return [list(islice(in_order, len(row))) for row in rows]

    def offsets(self, text: str, special_tokens: bool) -> list[tuple[int, int]]:
        """Return the span of each token in the text."""
        with _one_long_text if len(text) > _LONG_TEXT_BYTES else nullcontext():
            return self.backend.encode(encodable(text), add_special_tokens=special_tokens).offsets

    def knows(self, token: object) -> bool:
        return isinstance(token, int) and 0 <= token < 1 << 32 and self.backend.id_to_token(token) is not None

    def piece(self, token: int) -> str:
        if not self.knows(token):
            return f"<{token}>"
        raw, text = self.backend.id_to_token(token), self.backend.decode([token], skip_special_tokens=False)
        return str(raw) if not text or "\ufffd" in text else text

    def text(self, tokens: Sequence[int]) -> str:
        """Decode ids, leaving out ignored labels and showing ids outside the vocabulary as numbers."""
        text = ""
        for known, run in groupby((token for token in tokens if token != IGNORED), self.knows):
            ids = list(run)
            part = self.backend.decode(ids, skip_special_tokens=False) if known else " ".join(f"<{i}>" for i in ids)
            text += f" {part}" if text[-1:].strip() and part[:1].strip() else part
        return text
