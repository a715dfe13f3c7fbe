"""The probe of the reward kernels."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from deepspeed_rl.kernels.last_number import ByteTable, Number, match_last_number
from deepspeed_rl.kernels.text_match import MatchMode, find_fragments, match_text
from deepspeed_rl.self_test.probe import Inputs, Probe

# These are the bytes of each token in a small vocabulary.
PIECES = [b"", b"12", b"00", b",", b"1", b"200", b" so ", b"\\boxed{", b"}", b"#### ", b"-", b"\n"]
PIECES += [b"{,}", b",\\!", "\u202f".encode(), b".", b"{.}", b" ", "\u2013".encode()]
# Each reward accepts some of these token sequences as the answer 1200, and rejects others.
REPLIES = [
    [1, 2],
    [6] * 300 + [7, 1, 2, 8],
    [9, 4, 3, 5, 11],
    [9, 10, 1, 2],
    [7, 1, 8, 6, 1],
    [1, 2, 6, 5],
    [9, 7, 4, 12, 5, 8],
    [9, 7, 4, 13, 5, 15, 2, 8],
    [9, 7, 4, 14, 5, 14, 5, 8],
    [9, 7, 1, 2, 16, 2, 8],
    [9, 7, 18, 17, 1, 2, 8],
    [0],
]


def _run_reward(inputs: Inputs, name: str) -> list[Tensor]:
    width = max(map(len, REPLIES))
    ids = inputs.upload([reply + [0] * (width - len(reply)) for reply in REPLIES])
    lengths = inputs.upload(list(map(len, REPLIES)))
    table = ByteTable.from_pieces(PIECES, inputs.device)
    numbers = [Number(negative=False, whole=b"1200", fraction=b"")] * len(REPLIES)
    # Every reward also searches for fragments, to find the replies with thinking or answer tags.
    found = find_fragments(ids, lengths, table, [b"1200", b"boxed{1", b"-"])
    if name == "last_number":
        return [found, match_last_number(ids, lengths, table, numbers)]
    answer_lists: list[Sequence[bytes | Number]] = []
    if name in ("gsm8k", "boxed"):
        answer_lists.append(numbers)
    if name != "gsm8k":
        answer_lists.append([b"1200"] * len(REPLIES))
    mode = cast(MatchMode, name)
    return [found, *(match_text(mode, ids, lengths, table, each) for each in answer_lists)]


def list_reward_probes(name: str) -> list[Probe]:
    """Returns the probes for a built-in reward."""
    return [Probe("reward_kernels", _run_reward, (name,), torch.float32)]
