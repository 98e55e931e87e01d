"""Which Hugging Face tokenizers llama.cpp can repeat, and as which of its own."""

import json
from typing import Any, NamedTuple

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_OTHER, _UPPER, _LOWER = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
# llama.cpp has the ways to split text built in, and a file names one.
_SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (rf"{_CONTRACTIONS}|{_OTHER}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}",): "llama-bpe",
    (rf"{_CONTRACTIONS}|{_OTHER}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}",): "qwen2",
    (
        rf"{_OTHER}{_UPPER}*{_LOWER}+|{_OTHER}{_UPPER}+{_LOWER}*|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}",
    ): "tekken",
}


class Description(NamedTuple):
    spec: Any  # as in tokenizer.json
    splitter: str  # llama.cpp's name for how it splits text
    adds_space: bool = False  # before the first word


def describe(tokenizer: Any, rows: int) -> Description:
    """Or a ``ValueError``. ``rows`` is how many the model's embedding has."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    spec: Any = (
        json.loads(backend.to_str()) if backend else {"model": {"type": type(tokenizer).__name__}}
    )
    if spec["model"]["type"] != "BPE":
        raise _unknown(f"it is a {spec['model']['type']}, and no BPE of the tokenizers library")
    if (count := max(spec["model"]["vocab"].values(), default=-1) + 1) > rows:
        raise ValueError(
            f"the tokenizer has {count} tokens and the model {rows}; is it the right one?"
        )
    return _sentencepiece(spec) if spec["model"]["byte_fallback"] else _byte_level(spec)


def problem_with_own(config: Any) -> str:
    """With the tokenizer that lies beside the model's weights, or "". Nothing is downloaded."""
    from transformers import AutoTokenizer
    from transformers.utils import cached_file

    if not config.name_or_path:
        return ""
    try:
        # Without its files, AutoTokenizer would make up an empty one.
        cached_file(config.name_or_path, "tokenizer_config.json", local_files_only=True)
        tokenizer = AutoTokenizer.from_pretrained(
            config.name_or_path, local_files_only=True, trust_remote_code=False
        )
    except Exception:  # it is elsewhere, so export is the first to see it
        return ""
    try:
        describe(tokenizer, config.vocab_size)
    except ValueError as error:
        return f"export will refuse the tokenizer of {config.name_or_path}. {error}"
    return ""


def _unknown(reason: str) -> ValueError:
    return ValueError(f"llama.cpp would not give this tokenizer's tokens: {reason}")


def _steps(stage: Any) -> list[Any]:
    """The steps of a normalizer or pre-tokenizer."""
    if stage is None or stage["type"] != "Sequence":
        return [stage] if stage else []
    parts = stage.get("normalizers") or stage.get("pretokenizers") or []
    return [step for part in parts for step in _steps(part)]


def _byte_level(spec: Any) -> Description:
    steps = _steps(spec["pre_tokenizer"])
    splits = tuple(filter(None, map(_split_of, steps)))
    if splits not in _SPLITTERS or steps[-1]["type"] != "ByteLevel":
        raise _unknown(f"it splits text by {steps}")
    if any(step["type"] != "NFC" for step in _steps(spec["normalizer"])):
        raise _unknown(f"it normalizes text by {spec['normalizer']}")
    return Description(spec, _SPLITTERS[splits])


def _split_of(step: Any) -> str:
    if step.get("add_prefix_space") or step.get("individual_digits") is False:
        return "unknown"
    if step["type"] == "ByteLevel" and not step["use_regex"]:
        return ""
    return step.get("pattern", {}).get("Regex", step["type"])


def _sentencepiece(spec: Any) -> Description:
    steps = _steps(spec["normalizer"]) + _steps(spec["pre_tokenizer"])
    for step in steps:
        is_on_spaces = step.get("pattern") == {"String": " "}
        if not (is_on_spaces or step["type"] in ("Prepend", "Metaspace")):
            raise _unknown(f"it prepares text by {step}")
    adds = (s["type"] == "Prepend" or s.get("prepend_scheme", "never") != "never" for s in steps)
    return Description(spec, "default", any(adds))
