"""A Hugging Face tokenizer, as the one of llama.cpp's that gives the same tokens."""

import re
from typing import Any

import gguf
from gguf import TokenType

from qatsync.targets.llama_cpp_tokenizers import describe

_SPACE = "\u2581"  # SentencePiece's
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


def add(file: gguf.GGUFWriter, tokenizer: Any, model: Any) -> None:
    spec, splitter, adds_space = describe(tokenizer, model.config.vocab_size)
    tokens, types = _tokens(spec, model.config.vocab_size, tokenizer.unk_token)
    if spec["model"]["byte_fallback"]:
        _add_sentencepiece(file, spec, tokens)
        file.add_add_space_prefix(adds_space)
    else:
        file.add_tokenizer_model("gpt2")
        file.add_token_merges([" ".join(pair) for pair in spec["model"]["merges"]])
    file.add_tokenizer_pre(splitter)
    file.add_token_list(tokens)
    file.add_token_types(types)
    _add_special_tokens(file, tokenizer, model)
    if template := tokenizer.chat_template:
        is_one = isinstance(template, str)
        file.add_chat_template(
            template if is_one else [{"name": n, "template": t} for n, t in template.items()]
        )


def _tokens(spec: Any, rows: int, unknown: str | None) -> tuple[list[str], list[TokenType]]:
    """One for each row of the embedding, which is often padded."""
    found = {}
    for token, index in spec["model"]["vocab"].items():
        is_byte = spec["model"]["byte_fallback"] and _BYTE.fullmatch(token)
        found[index] = token, TokenType.BYTE if is_byte else TokenType.NORMAL
    for added in spec["added_tokens"]:  # Gemma 3's go beyond the embedding, for images
        token, kind = added["content"], TokenType.CONTROL
        if not added["special"]:  # llama.cpp looks for these before it replaces spaces
            token, kind = token.replace(_SPACE, " "), TokenType.USER_DEFINED
        elif token == unknown and spec["model"]["byte_fallback"]:
            kind = TokenType.UNKNOWN
        found[added["id"]] = token, kind
    pairs = [found.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(rows)]
    return [token for token, _ in pairs], [kind for _, kind in pairs]


def _add_sentencepiece(file: gguf.GGUFWriter, spec: Any, tokens: list[str]) -> None:
    # llama.cpp makes the token with the highest score first, and BPE that of the earliest merge.
    merges = spec["model"]["merges"]
    ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
    file.add_tokenizer_model("llama")
    file.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])


def _add_special_tokens(file: gguf.GGUFWriter, tokenizer: Any, model: Any) -> None:
    for name in ("bos", "eos", "unk", "pad"):
        index = getattr(tokenizer, f"{name}_token_id")
        if index is not None and index < model.config.vocab_size:
            getattr(file, f"add_{name}_token_id")(index)
    framed = tokenizer("a")["input_ids"]
    file.add_add_bos_token(framed[0] == tokenizer.bos_token_id)
    file.add_add_eos_token(framed[-1] == tokenizer.eos_token_id)


def add_stop_tokens(file: gguf.GGUFWriter, tokenizer: Any, model: Any) -> list[str]:
    """A chat model may end its turn with other tokens than the tokenizer's. Returns warnings."""
    given = model.generation_config.eos_token_id
    stops = [given] if isinstance(given, int) else list(given or ())
    others = [i for i in stops if i != tokenizer.eos_token_id and i < model.config.vocab_size]
    places = file.add_eot_token_id, file.add_eom_token_id
    for add_stop, index in zip(places, others, strict=False):
        add_stop(index)
    if not (left_out := others[len(places) :]):
        return []
    return [
        f"a GGUF file names three tokens that end generation, so llama.cpp may not stop at the "
        f"tokens {left_out} of generation_config.eos_token_id. Give it those as stop strings."
    ]
