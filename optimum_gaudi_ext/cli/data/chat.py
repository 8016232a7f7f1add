"""Writes a chat with the tokenizer's template, and finds the replies in it."""

from collections.abc import Iterator, Sequence
from typing import Any

from optimum_gaudi_ext.cli.data.records import Chat
from optimum_gaudi_ext.planning.messages import GaudiError


def written(chat: Chat, tokenizer: Any) -> tuple[str, Iterator[tuple[int, int]]]:
    """The text, and where each reply starts and ends, with the mark that closes its turn.

    Few templates mark the replies, so these are found by writing the chat up to each.
    """

    def up_to(count: int, prompting: bool = False) -> str:
        try:
            text: str = tokenizer.apply_chat_template(
                chat.messages[:count], chat.tools, add_generation_prompt=prompting, tokenize=False
            )
        except Exception as error:  # A template is a program, and raises what it likes.
            raise GaudiError(f"{chat.where}: the chat template refuses this: {error}") from error
        return text

    def spans() -> Iterator[tuple[int, int]]:
        for index in chat.replies:
            start = in_common(up_to(index, prompting=True), whole)
            reply = chat.messages[index]["content"].strip()
            yield start, _end(whole, start, up_to(index + 1), reply)

    if not tokenizer.chat_template:
        raise GaudiError(
            f"{chat.where} is a chat, but the tokenizer of {tokenizer.name_or_path} has no chat "
            "template. Choose an instruction-tuned --model, put a chat_template.jinja into the "
            "model's folder, or write the records as prompt and completion."
        )
    whole = up_to(len(chat.messages))
    return whole, spans()


def in_common(one: Sequence[Any], other: Sequence[Any]) -> int:
    """The length of the opening that they share."""
    size = min(len(one), len(other))
    if one[:size] == other[:size]:
        return size
    return next(place for place in range(size) if one[place] != other[place])


def _end(whole: str, start: int, so_far: str, reply: str) -> int:
    if whole.startswith(so_far):
        return len(so_far)
    # Some write the last turn differently: with its reasoning, or with the end token after it.
    answer = reply.rpartition("</think>")[2].strip()
    if not answer or (found := whole.find(answer, start)) < 0:
        return in_common(so_far, whole)
    end, closing = found + len(answer), so_far.rpartition(answer)[2]
    return end + in_common(closing, whole[end:])
