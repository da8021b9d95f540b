"""Parses the command line."""

import argparse
import signal
import sys

from vllm_ckq.cli import demo
from vllm_ckq.cli.machine import MachineError
from vllm_ckq.cli.server import ServerError


def main(arguments: list[str] | None = None) -> None:
    """Run `ckq`."""
    parser = argparse.ArgumentParser(prog="ckq", description="Tools of the vllm-ckq plugin.")
    commands = parser.add_subparsers(dest="command", required=True)
    summary = "quantize a small model, serve it with --quantization ckq, and ask it a question"
    command = commands.add_parser("demo", help=summary, description=summary)
    command.add_argument(
        "--model", default=demo.MODEL, help="an unquantized chat model (default: %(default)s)"
    )
    command.add_argument(
        "--prompt", default=demo.PROMPT, help="the question (default: %(default)s)"
    )
    command.add_argument("serve_flags", nargs="*", help="more flags for vllm serve, after --")
    summary = "check every kernel on this GPU, and time it beside vLLM's own"
    commands.add_parser("check", help=summary, description=summary)
    options = parser.parse_args(arguments)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped too
    try:
        if options.command == "demo":
            demo.run(options.model, options.prompt, options.serve_flags)
        else:
            from vllm_ckq.cli import check

            if failures := check.run():
                sys.exit(f"ckq: {failures} kernels failed")
    except (demo.DemoError, MachineError, ServerError) as error:
        sys.exit(f"ckq: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
