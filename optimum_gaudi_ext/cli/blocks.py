"""Packs documents into blocks of one length, so that every batch has one shape."""

import re
from array import array
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import Dataset

from optimum_gaudi_ext.planning.messages import GaudiError

MAX_HELD_OUT_BLOCKS = 64
_PIECE_CHARACTERS = 100_000
_WORD_BOUNDARY = re.compile(r"(?<=\S) (?=\S)")


class Blocks(Dataset[dict[str, torch.Tensor]]):
    def __init__(self, tokens: torch.Tensor) -> None:
        self.tokens = tokens

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        block = self.tokens[index].long()
        labels = block.clone()
        labels[0] = -100  # Never predicted, yet for some models the Trainer would count it.
        # With a mask, the model does not read the device to look for packed sequences.
        return {"input_ids": block, "attention_mask": torch.ones_like(block), "labels": labels}


def pack(documents: list[str], tokenizer: Any, length: int) -> tuple[Blocks, Blocks]:
    """Return the blocks to train on, and the last tenth of them, at most 64, held out."""
    separator = next(
        (
            [token]
            for token in (tokenizer.eos_token_id, tokenizer.sep_token_id)
            if token is not None
        ),
        [],
    )
    opens_with_bos = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
    tokens = array("i")
    for document in documents:
        tokens.extend([tokenizer.bos_token_id] if opens_with_bos else [])
        for piece in _pieces(document):
            tokens.extend(tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"])
        tokens.extend(separator)

    count = len(tokens) // length
    if count < 2:
        raise GaudiError(
            f"The data has {len(tokens)} tokens, but one block to train on and one to hold out "
            f"need {2 * length}. Add text, or lower --max_length."
        )
    blocks = torch.frombuffer(tokens, dtype=torch.int32)[: count * length].view(count, length)
    held_out = min(max(count // 10, 1), MAX_HELD_OUT_BLOCKS)
    return Blocks(blocks[:-held_out]), Blocks(blocks[-held_out:])


def _pieces(document: str) -> Iterator[str]:
    """A tokenizer needs about a hundred times a text's size, so long ones are cut between words."""
    start = 0
    while boundary := _WORD_BOUNDARY.search(document, start + _PIECE_CHARACTERS):
        yield document[start : boundary.start()]
        start = boundary.start()
    yield document[start:]
