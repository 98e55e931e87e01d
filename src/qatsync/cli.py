"""The ``qatsync`` command: arguments in, calls out."""

import argparse
import importlib
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from qatsync._terminal import escaped, flush, needs_no_traceback, say

# Each module has add_arguments(parser) and run(args) -> exit status. Only the chosen one is loaded.
COMMANDS = {
    "train": ("qatsync.train.command", "quantize an image classifier, from folder to ONNX file"),
    "export": ("qatsync.train.export_command", "write a checkpoint as a quantized ONNX file"),
    "report": ("qatsync.train.report_command", "show where the quantization error comes from"),
    "benchmark": ("qatsync.train.benchmark_command", "time the quantized file against float"),
    "check": ("qatsync.checking.command", "say whether a model survives being split"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {escaped(message)} (see {self.prog} --help)\n")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="qatsync", description="Quantization-aware training on any workers.")
    # torch.distributed.launch puts this before the command. It sets LOCAL_RANK too.
    parser.add_argument("--local-rank", "--local_rank", type=int, help=argparse.SUPPRESS)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    chosen = next((word for word in argv if word in COMMANDS), None)
    for name, (module_name, summary) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name == chosen:
            module = importlib.import_module(module_name)
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        commands.choices[args.command].error(f"unrecognized arguments: {' '.join(unknown)}")
    return args


def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = parse(sys.argv[1:] if argv is None else argv)
        return args.run(args)
    except Exception as error:
        if not needs_no_traceback(error):
            raise
        say(f"qatsync: error: {' '.join(str(error).split())}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        say("qatsync: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    finally:
        flush()
