"""The op table: the handler of each torch function that can be quantized."""

from qatsync.ops import clamps, elementwise, embedding, layers, norm, recurrent

_FAMILIES = layers, recurrent, embedding, norm, clamps, elementwise

OPS = {func: op for family in _FAMILIES for op, funcs in family.ROWS for func in funcs}
