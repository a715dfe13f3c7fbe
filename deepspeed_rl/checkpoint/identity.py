"""Tells a run that is being resumed from another run in the same folder.

A run's identity is a flat dict: its settings by dotted key, facts about its model and its data,
whose keys begin with "the" or "rl.data:", and the hashes of contents.py, whose keys begin with one
of the prefixes below. The keys are part of the stored format.
"""

import copy
import dataclasses
import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from deepspeed_rl.redaction import digest_secrets

# The prefix of a hash's key says what a change does, apart from being reported.
FIXED_PREFIX = "rl.fixed: "  # It is refused.
ROLLOUTS_PREFIX = "rl.rollouts: "  # The saved groups start anew, and scores are incomparable.
SCORES_PREFIX = "rl.scores: "  # Scores are incomparable.
UPDATES_PREFIX = "rl.updates: "  # Only the updates differ.
OBSERVERS_PREFIX = "rl.observers: "  # Even a finished run accepts it.
_PREFIXES = (FIXED_PREFIX, ROLLOUTS_PREFIX, SCORES_PREFIX, UPDATES_PREFIX, OBSERVERS_PREFIX)
# These keys hold what a resumed run looks up. They are not compared.
FILE_HASHES_KEY = "rl.file_hashes"
USER_FILES_KEY = "rl.user_files"
LAUNCH_KEY = "rl.launch"
# A variable with a timestamp or a job's name has a second key, ending so, for its hash without it.
WITHOUT_TIMESTAMPS = " without timestamps"

# A checkpoint means nothing if one of these changes. All other keys may change when a run resumes.
FIXED = re.compile(
    r"""
    rl\.algorithm(?!\.oversampling)\b.*
    | rl\.lora(?!\.merge|\.adapter|\.options\.lora_dropout)\b.*
    | rl\.(seed|prompts_per_step|images|train_tower|quantization|sources)
    | rl\.(sources\.\d+\.)?(name|weight|env|env\.id|workflow|data\.shuffle|data\.stream)
    | rl\.(data|fixed):[ ].*
    | the[ ].*
    | precision
    | data_types\..*
    | fp16\.(?!enabled).*
    | optimizer\.(type|params\.(torch_adam|amsgrad|centered))
    # ZeRO's shards are loaded by position, so only what is known to keep their layout may change.
    | zero_optimization\.
      (?!stage3_|offload_param|.*bucket_size|.*pin_memory|overlap_comm|contiguous_gradients).*
    """,
    re.VERBOSE,
)
# These have no effect on what a step does, so a change of them is not reported.
IGNORED = re.compile(
    r"rl\.(output_dir|steps|epochs|report\..*|file_hashes|user_files|launch)"
    rf"|rl\..*{WITHOUT_TIMESTAMPS}"
)
# After a change of these, later scores cannot be compared with earlier ones.
AFFECTS_SCORES = re.compile(
    r"rl\.((eval\.)?sampling\..*|eval\.pass_(reward|on)|(sources\.\d+\.)?(reward|data\.eval.*))"
    r"|rl\.(rollouts|scores): .*"
)
# After a change of these, the groups that a checkpoint holds must be rolled out again.
AFFECTS_ROLLOUTS = re.compile(
    r"rl\.(max_staleness|sampling\.|(sources\.\d+\.)?(reward|data|env|workflow_args|tools)).*"
    r"|rl\.(curriculum|sampler|rollouts: .*)"
)

# These are the hashes of rows that may follow a curriculum or a global generator.
GENERATED_ROWS = re.compile(r"rl\.rollouts: .* in the first \d+ generated rows of .*")

# Each of these settings is a path, and the hash whose key begins so covers what lies there.
_HASHES_OF_PATHS = {
    r"rl\.model": f"{FIXED_PREFIX}a weight file of the model",
    r"rl\.lora\.adapter": f"{FIXED_PREFIX}a weight file of the starting adapter",
    r"rl\.algorithm\.teacher": f"{FIXED_PREFIX}a weight file of the teacher",
    r"rl\.algorithm\.reference": f"{FIXED_PREFIX}a weight file of the reference",
    r"rl\.algorithm\.critic\.model": f"{FIXED_PREFIX}a weight file of the critic",
    r"rl\.(sources\.\d+\.)?data\.train": f"{FIXED_PREFIX}the column ",
    r"rl\.(sources\.\d+\.)?data\.eval": f"{SCORES_PREFIX}the evaluation data ",
}

# These settings hold the paths of models among other values.
_HASHES_OF_INNER_PATHS = {
    r"rl\.(sources\.\d+\.)?reward": f"{ROLLOUTS_PREFIX}a weight file of the reward ",
    r"rl\.auxiliary_models": f"{ROLLOUTS_PREFIX}a weight file of the auxiliary model ",
}

# These describe a new adapter. Earlier releases accepted any values beside a saved one.
_OF_NEW_ADAPTER = re.compile(r"rl\.lora\.(r|alpha|target_modules|options)")

# This matches the folder in a JSON string such as "folder/file.py:function".
_FOLDER_OF_USER_CODE = re.compile(r'(?<=")[^"]*/(?=[^"/]+\.py:\w+")')

_SHOWN_CHARACTERS = 80


def flatten(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    """Yields each setting within `value` as a JSON value, under its dotted key below `key`.

    A section has an entry of its own too, so that adding or removing it counts as a change.
    """
    if dataclasses.is_dataclass(value):
        yield key, "set"
        for field in dataclasses.fields(value):
            yield from flatten(getattr(value, field.name), f"{key}.{field.name}")
    elif key == "rl.sources":
        yield key, len(value)
        for index, source in enumerate(value):
            yield from flatten(source, f"{key}.{index}")
    elif isinstance(value, dict) and not key.startswith("rl"):
        for name, item in value.items():
            yield from flatten(item, f"{key}.{name}".lstrip("."))
    else:
        text = json.dumps(value, default=dataclasses.asdict)
        # A user's code may move to another folder without making it another run.
        yield key, json.loads(_FOLDER_OF_USER_CODE.sub("", text))


def find_changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, str]:
    """Compares two identities, and returns a description of each change by its key."""
    changes = {}
    # Earlier releases have stored secrets as they are.
    before = digest_secrets(dict(before))
    for key in {**before, **after}:
        # An `rl` key that one side lacks is from another release, or its whole section has changed.
        if key.startswith("rl") and (key not in before or key not in after):
            continue
        if before.get(key) == after.get(key) or IGNORED.fullmatch(key):
            continue
        if _OF_NEW_ADAPTER.fullmatch(key) and _trains_only_saved_adapter(before):
            continue
        changes[key] = _describe_change(key, before.get(key), after.get(key))
    return changes


def is_move(key: str, before: Mapping[str, Any], after: Mapping[str, Any]) -> bool:
    """True if a setting is a path whose contents both identities have hashed, to compare those."""
    for pattern, start in _HASHES_OF_PATHS.items():
        if re.fullmatch(pattern, key):
            return any(name.startswith(start) and name in after for name in before)
    for pattern, start in _HASHES_OF_INNER_PATHS.items():
        if re.fullmatch(pattern, key):
            hashed = [name for name in {**before, **after} if name.startswith(start)]
            is_hashed = bool(hashed) and all(name in before and name in after for name in hashed)
            return is_hashed and _drop_model_paths(before[key]) == _drop_model_paths(after[key])
    return False


def differs_only_in_timestamps(
    key: str, before: Mapping[str, Any], after: Mapping[str, Any]
) -> bool:
    twin = key + WITHOUT_TIMESTAMPS
    return twin in before and before[twin] == after.get(twin)


def _drop_model_paths(setting: Any) -> object:
    """Returns the rewards or the auxiliary models without the paths of those that the run loads."""
    setting = copy.deepcopy(setting)
    if isinstance(setting, dict):
        blocks = [model for model in setting.values() if not model.get("base_url")]
    else:
        blocks = [reward["args"] for reward in setting or () if reward["name"] == "reward_model"]
    for block in blocks:
        block.pop("model", None)
    return setting


def _trains_only_saved_adapter(identity: Mapping[str, Any]) -> bool:
    """A critic gets a new adapter, whichever the policy starts from."""
    return bool(identity.get("rl.lora.adapter")) and identity.get("rl.algorithm.advantage") != "gae"


def list_conflicts(changes: Mapping[str, str]) -> list[str]:
    """Returns the descriptions of those changes that a run cannot resume with."""
    return [text for key, text in changes.items() if FIXED.fullmatch(key)]


def _describe_change(key: str, before: object, after: object) -> str:
    title = key
    if key.startswith(_PREFIXES):
        title = key.partition(": ")[2]
        if isinstance(after, str):
            return f"{title} has changed"
    old, new = json.dumps(before), json.dumps(after)
    # A long value is shown around its first difference.
    num_equal = len(os.path.commonprefix([old, new]))  # noqa: RUF071
    if num_equal >= _SHOWN_CHARACTERS // 2 and max(len(old), len(new)) > _SHOWN_CHARACTERS:
        start = num_equal - _SHOWN_CHARACTERS // 2
        old, new = (f"...{text[start:]}" if start else text for text in (old, new))
    return f"{title} was {old[:_SHOWN_CHARACTERS]} and is now {new[:_SHOWN_CHARACTERS]}"
