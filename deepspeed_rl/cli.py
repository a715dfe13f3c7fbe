"""The command line. It imports the trainer late, so that a bad argument is reported at once."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import ExitStack

from deepspeed_rl.concurrency import reaper
from deepspeed_rl.config.reading import read_config
from deepspeed_rl.console import ConsoleHandler
from deepspeed_rl.errors import InputError, explain, printable
from deepspeed_rl.machine.cards import find_card

logger = logging.getLogger(__package__)


def main(argv: Sequence[str] | None = None) -> None:
    """Runs the command, and turns any error into one message and an exit code."""
    arguments = parse_arguments(argv)
    is_rank0 = os.environ.get("RANK", "0") == "0"
    _configure_logging(is_rank0)
    reaper.start()
    heartbeat = None
    try:
        with ExitStack() as stack:
            # The ranks connect first of all, since a file may be missing on one machine only.
            if int(os.environ.get("WORLD_SIZE", 1)) > 1:
                from deepspeed_rl.distributed.collectives import get_local_device
                from deepspeed_rl.distributed.heartbeat import start_heartbeat

                heartbeat = stack.enter_context(start_heartbeat(get_local_device()))
            if arguments.check:
                _check_machine(is_rank0)
            else:
                _run_config(arguments, is_rank0)
    except (Exception, KeyboardInterrupt) as error:
        is_interrupt = isinstance(error, KeyboardInterrupt)
        exit_code = 128 + signal.SIGINT if is_interrupt else 1
        if heartbeat and heartbeat.failure:
            # The failure has been logged. An ordinary exit could wait for a dead rank for ever.
            sys.stdout.flush()
            os._exit(exit_code)
        if not is_interrupt:
            logger.error("%s", explain(error))
        sys.exit(exit_code)


def _run_config(arguments: argparse.Namespace, is_rank0: bool) -> None:
    config = read_config(arguments.config, arguments.set)

    from deepspeed_rl.trainer.setup.summary import describe_dry_run_on
    from deepspeed_rl.trainer.trainer import Trainer

    if arguments.ranks or arguments.gpu_gb or arguments.card:
        text = describe_dry_run_on(config, arguments.ranks or 1, arguments.gpu_gb, arguments.card)
        print(printable(text))
        return
    trainer = Trainer(config)
    if arguments.dry_run:
        if is_rank0:
            print(printable(trainer.describe()))
    elif arguments.export is not None:
        if is_rank0:
            trainer.export(arguments.export)
    elif arguments.eval_only is not False:
        # The flag without a value gives None, which asks for the default checkpoint.
        metrics = trainer.evaluate(arguments.eval_only)
        if is_rank0:
            _print_metrics(metrics)
    else:
        trainer.train()


def _check_machine(is_rank0: bool) -> None:
    from deepspeed_rl.check import report_on_machine

    def show(line: str) -> None:
        if is_rank0:
            print(printable(line), flush=True)

    can_train = report_on_machine(show)
    # Success must simply return, since the other ranks would take any SystemExit for a failure.
    if not can_train:
        sys.exit(1)


def _print_metrics(metrics: dict[str, float]) -> None:
    width = max((len(key) for key in metrics), default=0)
    for key in sorted(metrics):
        print(printable(f"{key:<{width}}  {metrics[key]:.4g}"))


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    """Returns the arguments, or exits with a message if they do not go together."""
    parser = _build_parser()
    arguments = parser.parse_args(argv)
    if arguments.check and (arguments.config or arguments.set):
        parser.error(
            "--check tests the machine with a tiny model, and takes no config. "
            "To check one, use --dry-run"
        )
    if not arguments.check and not arguments.config:
        parser.error("the following arguments are required: --config")
    for size in arguments.ranks, arguments.gpu_gb:
        if size is not None and not (arguments.dry_run and 0 < size < 1e9):
            parser.error("--ranks and --gpu-gb take a number above 0, and need --dry-run")
    if arguments.card is not None:
        if not arguments.dry_run:
            parser.error("--card needs --dry-run. A run uses the card that it finds")
        try:
            arguments.card = find_card(arguments.card)
        except InputError as error:
            parser.error(str(error))
    return arguments


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description="Train a language model with reinforcement learning."
    )
    parser.add_argument("--config", help='a DeepSpeed config with an "rl" block')
    parser.add_argument(
        "--set",
        nargs="+",
        action="extend",
        default=[],
        metavar="KEY=VALUE",
        help="override a dotted key with a JSON value or a bare string, as in rl.steps=5",
    )
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument(
        "--check", action="store_true", help="describe this machine and test it; needs no config"
    )
    modes.add_argument(
        "--dry-run",
        action="store_true",
        help="check the config and the data, and estimate memory and time; load no weights",
    )
    modes.add_argument(
        "--eval-only",
        nargs="?",
        default=False,
        metavar="CHECKPOINT",
        help="evaluate a step, 'last', 'best', or 0 for rl.model; "
        "by default the last, if there is one",
    )
    modes.add_argument(
        "--export",
        nargs="?",
        const="last",
        metavar="CHECKPOINT",
        help="write the model of a step, 'last' or 'best' for from_pretrained",
    )
    parser.add_argument("--ranks", type=int, help="with --dry-run: plan for so many ranks")
    parser.add_argument(
        "--gpu-gb", type=float, help="with --dry-run: plan for GPUs that have so many GiB free"
    )
    parser.add_argument("--card", help="with --dry-run: plan for this GPU, such as H100")
    # Launchers pass this argument, and also set LOCAL_RANK, which is what counts.
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    return parser


def _configure_logging(is_rank0: bool) -> None:
    logger.addHandler(ConsoleHandler())
    logger.setLevel(logging.INFO if is_rank0 else logging.ERROR)
    logger.propagate = False
    if not sys.stderr.isatty():
        # transformers' progress bars would put carriage returns into a log file.
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
