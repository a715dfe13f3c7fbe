"""The command line."""

import argparse
import logging
import os
import sys
import time
from collections.abc import Sequence

from .config import read_config
from .errors import InputError

GRACE_SECONDS = 30  # on a busy machine, ranks start many seconds apart


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a language model with reinforcement learning.")
    parser.add_argument("--config", required=True, help='a DeepSpeed config with an "rl" block')
    parser.add_argument(
        "--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE",
        help="override a dotted key with a JSON value or a bare string, as in rl.steps=5",
    )  # fmt: skip
    parser.add_argument("--dry-run", action="store_true", help="check the config and the data; load no weights")
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # launchers pass it
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    is_first_rank = os.environ.get("RANK", "0") == "0"
    log = logging.getLogger(__package__)
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO if is_first_rank else logging.ERROR)
    log.propagate = False
    try:
        config = read_config(arguments.config, arguments.set)
        from .training.trainer import Trainer  # slow to import, so a bad config is reported first

        trainer = Trainer(config)
        if not arguments.dry_run:
            trainer.train()
        elif is_first_rank:
            print(trainer.describe())
    except InputError as error:
        if not is_first_rank:  # the first rank most likely has the same message, and the launcher will then end us
            time.sleep(GRACE_SECONDS)
        sys.exit(f"error: {error}")
