"""A Hugging Face tokenizer, as the one of llama.cpp's that gives the same tokens."""

import json
import re
from typing import Any

import gguf
from gguf import TokenType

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
_SPACE = "\u2581"  # SentencePiece's
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


def add(file: gguf.GGUFWriter, tokenizer: Any, model: Any) -> None:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    spec = (
        json.loads(backend.to_str()) if backend else {"model": {"type": type(tokenizer).__name__}}
    )
    if spec["model"]["type"] != "BPE":
        raise _unknown(f"it is a {spec['model']['type']}, and no BPE of the tokenizers library")
    tokens, types = _tokens(spec, model.config.vocab_size, tokenizer.unk_token)
    if spec["model"]["byte_fallback"]:
        _add_sentencepiece(file, spec, tokens)
    else:
        _add_byte_level(file, spec)
    file.add_token_list(tokens)
    file.add_token_types(types)
    _add_special_tokens(file, tokenizer, model)
    if template := tokenizer.chat_template:
        is_one = isinstance(template, str)
        file.add_chat_template(
            template if is_one else [{"name": n, "template": t} for n, t in template.items()]
        )


def _unknown(reason: str) -> ValueError:
    return ValueError(f"llama.cpp would not give this tokenizer's tokens: {reason}")


def _tokens(spec: Any, rows: int, unknown: str | None) -> tuple[list[str], list[TokenType]]:
    """One for each row of the embedding, which is often padded."""
    found = {}
    for token, index in spec["model"]["vocab"].items():
        is_byte = spec["model"]["byte_fallback"] and _BYTE.fullmatch(token)
        found[index] = token, TokenType.BYTE if is_byte else TokenType.NORMAL
    if max(found) >= rows:
        raise ValueError(
            f"the tokenizer has {max(found) + 1} tokens and the model {rows}; is it the right one?"
        )
    for added in spec["added_tokens"]:  # Gemma 3's go beyond the embedding, for images
        token, kind = added["content"], TokenType.CONTROL
        if not added["special"]:  # llama.cpp looks for these before it replaces spaces
            token, kind = token.replace(_SPACE, " "), TokenType.USER_DEFINED
        elif token == unknown and spec["model"]["byte_fallback"]:
            kind = TokenType.UNKNOWN
        found[added["id"]] = token, kind
    pairs = [found.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(rows)]
    return [token for token, _ in pairs], [kind for _, kind in pairs]


def _steps(stage: Any) -> list[Any]:
    """The steps of a normalizer or pre-tokenizer."""
    if stage is None or stage["type"] != "Sequence":
        return [stage] if stage else []
    parts = stage.get("normalizers") or stage.get("pretokenizers") or []
    return [step for part in parts for step in _steps(part)]


def _add_byte_level(file: gguf.GGUFWriter, spec: Any) -> None:
    steps = _steps(spec["pre_tokenizer"])
    splits = tuple(filter(None, map(_split_of, steps)))
    if splits not in _SPLITTERS or steps[-1]["type"] != "ByteLevel":
        raise _unknown(f"it splits text by {steps}")
    if any(step["type"] != "NFC" for step in _steps(spec["normalizer"])):
        raise _unknown(f"it normalizes text by {spec['normalizer']}")
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre(_SPLITTERS[splits])
    file.add_token_merges([" ".join(pair) for pair in spec["model"]["merges"]])


def _split_of(step: Any) -> str:
    if step.get("add_prefix_space") or step.get("individual_digits") is False:
        return "unknown"
    if step["type"] == "ByteLevel" and not step["use_regex"]:
        return ""
    return step.get("pattern", {}).get("Regex", step["type"])


def _add_sentencepiece(file: gguf.GGUFWriter, spec: Any, tokens: list[str]) -> None:
    steps = _steps(spec["normalizer"]) + _steps(spec["pre_tokenizer"])
    for step in steps:
        is_on_spaces = step.get("pattern") == {"String": " "}
        if not (is_on_spaces or step["type"] in ("Prepend", "Metaspace")):
            raise _unknown(f"it prepares text by {step}")
    # llama.cpp makes the token with the highest score first, and BPE that of the earliest merge.
    merges = spec["model"]["merges"]
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    file.add_tokenizer_model("llama")
    file.add_tokenizer_pre("default")
    file.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    file.add_add_space_prefix(
        any(s["type"] == "Prepend" or s.get("prepend_scheme", "never") != "never" for s in steps)
    )


def _add_special_tokens(file: gguf.GGUFWriter, tokenizer: Any, model: Any) -> None:
    for name in ("bos", "eos", "unk", "pad"):
        index = getattr(tokenizer, f"{name}_token_id")
        if index is not None and index < model.config.vocab_size:
            getattr(file, f"add_{name}_token_id")(index)
    # A chat model may end its turn with another token than the tokenizer's.
    stops = model.generation_config.eos_token_id
    others = [i for i in stops if i != tokenizer.eos_token_id] if isinstance(stops, list) else []
    for add_stop, index in zip(
        (file.add_eot_token_id, file.add_eom_token_id), others, strict=False
    ):
        add_stop(index)
    framed = tokenizer("a")["input_ids"]
    file.add_add_bos_token(framed[0] == tokenizer.bos_token_id)
    file.add_add_eos_token(framed[-1] == tokenizer.eos_token_id)
