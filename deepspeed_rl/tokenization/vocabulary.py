"""Detokenization: from token ids to text and to bytes."""

import functools
import re
from collections import defaultdict
from collections.abc import Sequence
from operator import itemgetter

from tokenizers.decoders import ByteLevel
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from deepspeed_rl.compat.transformers import TOKENIZER_DECODE_METHODS, get_byte_level_alphabet
from deepspeed_rl.tokenization.tags import THINKING_TAGS, find_paired_tags

# Byte-level BPE spells each byte as one printable character.
_BYTE_OF_CHARACTER = {character: byte for byte, character in get_byte_level_alphabet().items()}


class Vocabulary:
    """Decodes token ids.

    A model often has more ids than its tokenizer, and those decode to nothing. Tags such as
    <think> belong to a reply's text, so they are kept when special tokens are skipped.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer

    def text(self, ids: Sequence[int], special_tokens: bool = False) -> str:
        """Decodes `ids`. Special tokens are skipped unless `special_tokens` is set."""
        if self._is_byte_level:
            # This is ten times as fast as the tokenizer. The GPU idles while replies are decoded.
            table = self._token_bytes if special_tokens else self._token_bytes_without_special
            # `itemgetter` is twice as fast as a loop, but it returns a tuple only for several ids.
            pieces = itemgetter(*ids)(table) if len(ids) > 1 else [table[each] for each in ids]
            return b"".join(pieces).decode(errors="replace")
        kept = self._filter_ids(ids, special_tokens)
        return self.tokenizer.decode(kept, clean_up_tokenization_spaces=False)

    def strip_special_tokens(self, text: str) -> str:
        """Removes the special tokens from a decoded text."""
        return self._special_pattern.sub("", text)

    def list_token_bytes(self, special_tokens: bool = False) -> list[bytes]:
        """Returns the bytes that each token adds to a text, indexed by token id."""
        # Decoders treat the start of a text differently, so each token is decoded after an anchor.
        anchor = self._choose_anchor()
        anchor_length = len(self.text(anchor))
        ids = self._filter_ids(list(self._tokens), special_tokens)
        texts = self.tokenizer.batch_decode(
            [[*anchor, token_id] for token_id in ids], clean_up_tokenization_spaces=False
        )
        pieces = [b""] * (max(self._tokens) + 1)
        for token_id, text in zip(ids, texts, strict=True):
            # A token that holds part of a character decodes to the replacement character.
            partial = _decode_partial_token(self._tokens[token_id]) if "\ufffd" in text else None
            pieces[token_id] = partial or text[anchor_length:].encode()
        return pieces

    def _choose_anchor(self) -> list[int]:
        """Returns one token that decodes to ordinary text."""
        anchor = self.tokenizer.encode("a", add_special_tokens=False)[-1:]
        if self.text(anchor):
            return anchor
        ids = sorted(self._tokens)
        return [next(token_id for token_id in ids if self.text([token_id]).isalnum())]

    def _filter_ids(self, ids: Sequence[int], special_tokens: bool) -> list[int]:
        return [
            token_id
            for token_id in ids
            if token_id in self._tokens and (special_tokens or token_id not in self._special_ids)
        ]

    @functools.cached_property
    def _tokens(self) -> dict[int, str]:
        return {token_id: token for token, token_id in self.tokenizer.get_vocab().items()}

    @functools.cached_property
    def _is_byte_level(self) -> bool:
        """True if decoding only concatenates the bytes of the tokens."""
        for name in TOKENIZER_DECODE_METHODS:
            method = getattr(type(self.tokenizer), name, None)
            if method is not getattr(PreTrainedTokenizerFast, name):
                return False
        return isinstance(self.tokenizer.backend_tokenizer.decoder, ByteLevel)

    @functools.cached_property
    def _token_bytes(self) -> dict[int, bytes]:
        table = defaultdict(bytes)
        for token_id, token in self._tokens.items():
            table[token_id] = _decode_byte_level(token) or token.encode()
        return table

    @functools.cached_property
    def _token_bytes_without_special(self) -> dict[int, bytes]:
        return self._token_bytes | dict.fromkeys(self._special_ids, b"")

    @functools.cached_property
    def _special_ids(self) -> set[int]:
        """The ids of the special tokens, apart from the tags that belong to a reply's text."""
        tokenizer = self.tokenizer
        added = tokenizer.added_tokens_decoder
        special = {token.content: token_id for token_id, token in added.items() if token.special}
        tags = find_paired_tags(special)
        for thinking_tag in [*THINKING_TAGS, *THINKING_TAGS.values()]:
            tags.update(token for token in special if token in thinking_tag)
        tags -= {tokenizer.eos_token, tokenizer.bos_token, tokenizer.pad_token}
        return {token_id for token, token_id in special.items() if token not in tags}

    @functools.cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        tokens = [re.escape(self._tokens[token_id]) for token_id in self._special_ids]
        return re.compile("|".join(tokens) or "$^")


def _decode_partial_token(token: str) -> bytes | None:
    """Decodes a SentencePiece byte such as <0xE2>, or a token of byte-level BPE."""
    if re.fullmatch("<0x[0-9A-Fa-f]{2}>", token):
        return bytes.fromhex(token[3:5])
    return _decode_byte_level(token)


def _decode_byte_level(token: str) -> bytes | None:
    """Returns None if the token is not spelled in the alphabet of byte-level BPE."""
    if set(token) <= _BYTE_OF_CHARACTER.keys():
        return bytes(map(_BYTE_OF_CHARACTER.__getitem__, token))
    return None
