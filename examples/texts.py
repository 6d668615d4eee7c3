"""Text and JSON Lines files, as rows of tokens for a causal language model.

The default data is the Python language reference, as the standard library's `help` ships it.
"""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset

import instep

IGNORED = -100
"""The label of a token that is not to be predicted: one of a prompt, or padding."""

_JSON_LINES = (".jsonl", ".ndjson", ".json")
_FORMS = '{"text": ...}, {"prompt": ..., "completion": ...} or {"messages": [{"role": ..., "content": ...}]}'

Tokens = tuple[list[int], list[int]]
"""The token ids of one text, and their labels."""


def from_hub(kind: str, name: str) -> Any:
    """Load the model `name` with `from_pretrained` of the transformers class `kind`. Failures become ConfigErrors."""
    try:
        import transformers
    except ImportError:
        raise instep.ConfigError("This experiment needs transformers: install instep with the `lm` extra.") from None
    for client in ("httpx", "httpx2"):  # the Hub's would log every request
        logging.getLogger(client).setLevel(logging.WARNING)
    try:
        return getattr(transformers, kind).from_pretrained(os.path.expanduser(name))
    except (OSError, ValueError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise instep.ConfigError(f"model.name={name} is no folder or Hub name of a model: {reason}") from None


def cached_file(name: str, file: str) -> str | None:
    """Where the `file` of the model `name` lies on this machine, if it has one."""
    from transformers import utils

    try:
        return utils.cached_file(os.path.expanduser(name), file)  # type: ignore[no-any-return]
    except OSError:
        return None


class Rows(Dataset[dict[str, Tensor]]):
    """Each of `texts`, cut into rows that predict up to `length` tokens. Every labelled token is predicted once."""

    def __init__(self, texts: Iterator[Tokens], length: int) -> None:
        rows = [
            torch.tensor([ids[start : start + length + 1], labels[start : start + length + 1]], dtype=torch.int32)
            for ids, labels in texts
            for start in range(0, len(ids) - 1, length)
            if any(label != IGNORED for label in labels[start + 1 : start + length + 1])
        ]
        self.tokens = torch.cat([torch.empty(2, 0, dtype=torch.int32), *rows], 1)
        self.borders = torch.tensor([0, *(row.shape[1] for row in rows)]).cumsum(0)

    def __len__(self) -> int:
        return len(self.borders) - 1

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        ids, labels = self.tokens[:, self.borders[index] : self.borders[index + 1]].long()
        return {"input_ids": ids, "labels": labels}


def _padded(rows: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    fills = {"input_ids": 0, "labels": IGNORED}
    return {key: pad_sequence([row[key] for row in rows], True, fill) for key, fill in fills.items()}


class Texts(LightningDataModule):
    """Tokenised texts: one for each text file or JSON line. In a prompt or a chat, only the answers are learnt.

    Args:
        tokenizer: The name or folder of a model.
        path: A file, a folder of .txt, .md, .json and .jsonl files, or a list of those.
        val_path: Like `path`, for validation. Without it, `val_fraction` of the rows are held out.
        val_fraction: The fraction of rows to hold out, from 0 to below 1.
        field: The key of a line's text.
        max_length: The most tokens that a row predicts. A longer text is cut into several.
        batch_size: The number of rows in a batch.
    """

    def __init__(
        self,
        tokenizer: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
        path: str | Sequence[str] | None = None,
        val_path: str | Sequence[str] | None = None,
        val_fraction: float = 0.05,
        field: str = "text",
        max_length: int = 256,
        batch_size: int = 8,
    ) -> None:
        super().__init__()
        if max_length < 1 or not 0 <= val_fraction < 1:
            raise instep.ConfigError("data.max_length must be at least 1, and data.val_fraction from 0 to below 1.")
        reader = _Reader(from_hub("AutoTokenizer", tokenizer), field)
        rows = Rows(reader.bundled() if path is None else reader.files(path, "data.path"), max_length)
        held = 0 if val_path is not None or not val_fraction else max(1, round(val_fraction * len(rows)))
        if len(rows) <= held:
            raise instep.ConfigError(
                f"data.path={path} gives {len(rows)} row(s) of tokens, which leaves none to train on. Give more text, "
                "a smaller data.max_length, or data.val_fraction=0."
            )
        lengths, generator = [len(rows) - held, held], torch.Generator().manual_seed(0)
        self.train, held_out = torch.utils.data.random_split(rows, lengths, generator)
        self.val = held_out if val_path is None else Rows(reader.files(val_path, "data.val_path"), max_length)
        if val_path is not None and not len(self.val):
            raise instep.ConfigError(f"data.val_path={val_path} holds no text. Leave it out to hold out some rows.")
        self.batch_size = batch_size

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.train, self.batch_size, shuffle=True, collate_fn=_padded)

    def val_dataloader(self) -> Any:
        return DataLoader(self.val, self.batch_size, collate_fn=_padded) if len(self.val) else []


class _Reader:
    """Turns files into tokens with `tokenizer`. `field` is the key of a line's text."""

    def __init__(self, tokenizer: Any, field: str) -> None:
        self.tokenizer, self.field = tokenizer, field
        self.end = [own for own in [tokenizer.eos_token_id] if own is not None]

    def bundled(self) -> Iterator[Tokens]:
        from pydoc_data.topics import topics

        return (self._pair("", text) for text in dict.fromkeys(topics.values()))

    def files(self, given: str | Sequence[str], option: str) -> Iterator[Tokens]:
        for name in [given] if isinstance(given, str) else given:
            path = Path(name).expanduser()
            shown = [own for own in sorted(path.rglob("*")) if "/." not in f"/{own.relative_to(path).as_posix()}"]
            inside = [own for own in shown if own.is_file() and own.suffix.lower() in (".txt", ".md", *_JSON_LINES)]
            if not (path.is_file() or inside):
                raise instep.ConfigError(f"{option}: {path.absolute()} is no file, and holds no .txt, .md or .jsonl.")
            for file in inside or [path]:
                yield from self._file(file)

    def _file(self, path: Path) -> Iterator[Tokens]:
        try:
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise instep.ConfigError(f"{path} is not UTF-8, from byte {error.start}. Save it as that.") from None
        if "\0" in text:
            raise instep.ConfigError(f"{path} holds zero bytes, as UTF-16 does. Save it as UTF-8.")
        if path.suffix.lower() not in _JSON_LINES:
            yield from [self._pair("", text)] if text.strip() else []
            return
        for number, line in enumerate(text.split("\n"), 1):
            try:
                yield from [self._record(json.loads(line))] if line.strip() else []
            except json.JSONDecodeError as error:
                problem = f"is not JSON ({error.msg} at column {error.colno}). Write one object on each line"
                raise instep.ConfigError(f"Line {number} of {path} {problem}.") from None
            except ValueError as error:
                raise instep.ConfigError(f"Line {number} of {path} {error}") from None

    def _record(self, record: Any) -> Tokens:
        own = record if isinstance(record, dict) else {}
        if isinstance(own.get(self.field), str):
            return self._pair("", own[self.field])
        if isinstance(own.get("prompt"), str) and isinstance(own.get("completion"), str):
            return self._pair(own["prompt"], own["completion"])
        turns: Any = own["messages"] if isinstance(own.get("messages"), list) else [None]
        if all(isinstance(turn, dict) and isinstance(turn.get("content"), str) and "role" in turn for turn in turns):
            return self._chat(turns)
        has = f"has the keys {', '.join(own)}" if own else "is no object"
        raise ValueError(f"{has}. Write {_FORMS}, with strings, or name the text's key with data.field.")

    def _pair(self, prompt: str, completion: str) -> Tokens:
        """Tokenise `prompt` and `completion`, labelling only the latter. Special tokens in them stay plain text."""
        first = self.tokenizer(prompt, split_special_tokens=True, verbose=False).input_ids
        rest = self.tokenizer(completion, add_special_tokens=False, split_special_tokens=True, verbose=False).input_ids
        return first + rest + self.end, [IGNORED] * len(first) + rest + self.end

    def _chat(self, turns: list[dict[str, str]]) -> Tokens:
        if not self.tokenizer.chat_template:
            raise ValueError("is a chat, and this model has no chat template. Write a prompt and a completion.")
        if not any(turn["role"] == "assistant" for turn in turns[1:]):
            raise ValueError("is a chat in which no `assistant` answers, so there is nothing to learn.")

        def tokens(count: int, asking: bool = False) -> list[int]:
            options = {"add_generation_prompt": asking, "return_dict": False}
            return self.tokenizer.apply_chat_template(turns[:count], **options)  # type: ignore[no-any-return]

        ids = tokens(len(turns))
        labels = [IGNORED] * len(ids)
        for number, turn in enumerate(turns):
            if number and turn["role"] == "assistant":
                answer = slice(len(tokens(number, asking=True)), len(tokens(number + 1)))
                labels[answer] = ids[answer]
        return ids, labels
