"""Write the model in a snapshot to a file that load_state_dict takes."""

import argparse
import os
import sys
from pathlib import Path

import msgspec

from shoal.launcher.base import values
from shoal.launcher.cli.options import elastic_flags
from shoal.runtime.base.programs import module_command
from shoal.runtime.protocol.commits import Export

_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        type=elastic_flags.location,
        metavar="STATE_DIR_OR_SNAPSHOT",
        help="a folder or fsspec URL",
    )
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="FILE",
        help="a .safetensors file, or a .pt, .pth or .bin file for torch.load",
    )
    parser.add_argument(
        "--attribute",
        default="model",
        metavar="NAME",
        help="which of the state's attributes (default: %(default)s)",
    )
    parser.add_argument(
        "--step",
        type=values.whole_number,
        metavar="N",
        help="the snapshot of this step (default: the newest good one)",
    )
    parser.add_argument(
        "--keep-prefixes",
        action="store_true",
        help="leave 'module.' and '_orig_mod.' in the keys",
    )


def main(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    output = Path(arguments.output).expanduser()
    if output.suffix not in _SUFFIXES:
        parser.error(f"-o must end in one of {', '.join(_SUFFIXES)}")
    if output.is_dir() or not (output.parent.is_dir() and os.access(output.parent, os.W_OK)):
        parser.error(f"cannot write {arguments.output}; give a file in a folder on this machine")
    choices = (arguments.attribute, arguments.step, arguments.keep_prefixes)
    order = msgspec.json.encode(Export(arguments.source, str(output), *choices)).decode()
    # The work needs torch, which the launcher never imports.
    os.execv(sys.executable, module_command("shoal.torch.elastic._export", order))
