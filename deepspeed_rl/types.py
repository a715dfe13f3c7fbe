"""The records that pass between the parts of a run, in the order in which they are made.

- A `Task` is one row of data, with the workflow and the reward that apply to it.
- A `Prompt` is the tokenized input of one request to a rollout engine.
- An `Experience` is one token sequence, exactly as it was sampled.
- An episode is one run of a workflow on a task. It is a list of experiences, usually of one.
- A `Group` is a task with all its episodes. Advantages compare the episodes of a group.

An action is a token that the policy sampled. Only actions are trained on.
"""

import copy
import itertools
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

# A chat message in OpenAI's format: {"role": "user", "content": "..."}.
Message = dict[str, Any]
# A tool's definition in OpenAI's format: {"type": "function", "function": {"name": ...}}.
ToolSchema = dict[str, Any]
# A prompt before tokenization. Messages go through the chat template, and a string does not.
TextOrChat = str | list[Message]

# The prompt of an environment's row that has none.
NO_PROMPT = "(from the environment)"


class PromptImage(NamedTuple):
    """An image in a prompt. It stays encoded until the vision tower needs its pixels.

    Attributes:
        key: A 64-bit hash of `size` and `data`. Equal images have equal keys.
        size: The width and height to which the image is resized for the processor.
        data: The bytes of the image file. They are empty on a rank that does not need them.
        start: The index of the image's first placeholder token in its sequence.
        end: The index after its last placeholder token.
    """

    key: int
    size: tuple[int, int]
    data: bytes
    start: int = 0
    end: int = 0

    def __repr__(self) -> str:
        return f"<image {self.key:x}>"


@dataclass(frozen=True)
class Prompt:
    """A tokenized prompt, as a rollout engine takes it.

    Attributes:
        token_ids: The tokens, with the placeholder tokens of each image already expanded.
        images: The images in order. Each one names its span of `token_ids`.
        routed_experts: In a mixture of experts, those of an earlier completion that this prompt
            begins with. Its tokens then keep them.
    """

    token_ids: list[int]
    images: list[PromptImage] = field(default_factory=list)
    routed_experts: bytes = field(default=b"", repr=False)


@dataclass
class Task:
    """One row of data, or one seed of an environment, and how to roll it out.

    Attributes:
        prompt: A string or a list of messages, with `data.template` and the system prompt applied.
        answer: The reference answer, or None. A number is converted to text.
        columns: All columns of the row but the prompt's. Reward functions take them by name.
        workflow: A `Workflow` class or instance, or a function of `(task, model)`.
            None samples a single turn.
        workflow_args: The keyword arguments of the workflow.
        reward: Whatever `rl.reward` accepts. It scores the episodes that the workflow returns
            without a reward.
        batch_id: The index of the batch that the task was drawn for.
        task_id: The index of the task within that batch.
        seed: The seed of the task's samples. None derives it from `batch_id` and `task_id`.
        is_eval: True if the task is for evaluation, and is not trained on.
        stored_answer: The answer with the type that it has in the data. Users' rewards get this.
        chat_template_args: The keyword arguments of the chat template, such as `tools`.
        prompt_ids: The prompt's tokens. The list is empty until the prompt is tokenized.
        source: The row's location, such as "train.jsonl, line 3", for error messages.
        row: The whole row, unchanged.
        images: The images whose placeholder tokens are in `prompt_ids`.
    """

    prompt: TextOrChat = ""
    answer: Any = None
    columns: dict[str, Any] = field(default_factory=dict)
    workflow: Any = None
    workflow_args: dict[str, Any] = field(default_factory=dict)
    reward: Any = None
    batch_id: int = 0
    task_id: int = 0
    seed: int | None = None
    is_eval: bool = False
    stored_answer: Any = None
    chat_template_args: dict[str, Any] = field(default_factory=dict)
    prompt_ids: list[int] = field(default_factory=list)
    source: str = ""
    row: Mapping[str, Any] = field(default_factory=dict, repr=False)
    images: list[PromptImage] = field(default_factory=list, repr=False)

    @property
    def tokenized_prompt(self) -> Prompt:
        return Prompt(self.prompt_ids, self.images)

    def copy_for_workflow(self) -> "Task":
        """Returns a copy that a workflow may change, for example by appending to the messages."""
        prompt, answer, columns = copy.deepcopy((self.prompt, self.answer, self.columns))
        return replace(
            self,
            prompt=prompt,
            answer=answer,
            columns=columns,
            prompt_ids=copy.copy(self.prompt_ids),
            images=copy.copy(self.images),
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A stored pickle may lack `row`, and may hold `images` as an attribute of `prompt_ids`.
        images = list(getattr(state.get("prompt_ids"), "images", ()))
        vars(self).update({"row": {}, "images": images} | state)


class ExperienceId(NamedTuple):
    """Identifies an experience within a run. The first three fields identify its episode.

    Attributes:
        batch: The task's `batch_id`.
        task: The task's `task_id`.
        run: The index of the episode within its group.
        step: The index of the experience within its episode.
    """

    batch: int = 0
    task: int = 0
    run: int = 0
    step: int = 0


# The per-token lists of an experience, and the `struct` format in which each is serialized.
_ARRAY_FORMATS = {"tokens": "i", "action_mask": "?", "logprobs": "d", "versions": "i"}


@dataclass
class Experience:
    """One token sequence exactly as it was sampled: a prompt, and one or more turns.

    An episode has several experiences if a turn's prompt does not extend the tokens before it,
    as when a chat template drops earlier thinking. Its reward is then the sum of theirs.

    Attributes:
        tokens: [tokens]. The prompt, the replies, and whatever came between the replies.
        action_mask: [tokens]. True for each token that the policy sampled.
        logprobs: [actions]. The rollout engine's log-probabilities, or NaN if it reports none.
        versions: [actions]. The version of the weights that sampled each action.
        finish_reason: Why the last turn ended, such as "eos", "stop" or "length". It is also
            "length" if the episode outgrew the context.
        reward: None until the experience is scored, or if no reward applies.
        id: The runner fills it in.
        metrics: Numbers to log. Each key is averaged over the step.
        info: Free-form data, which is not trained on.
        turn_lengths: The number of actions in each turn. An empty list means one turn.
        turn_rewards: The reward of each turn. If it is empty, the last turn gets `reward`.
        scores: Each reward function's unweighted score, by its label. None means that the
            function does not apply, and NaN that it failed.
        temperature: The sampling temperature, which the update uses too. If it is None, the
            runner fills it in.
        routes: For router replay in a mixture of experts: the experts to which the rollout
            engine routed every token but the last, serialized.
        images: The images whose placeholder tokens are in `tokens`.
        failure: In an episode's last experience, why its workflow or its grading failed. Such an
            episode has the lowest reward of its group.
        sampling_masks: If the sampler filters or bans tokens, those that it could choose among at
            each action, serialized. `logprobs` are still those of the whole vocabulary.
        feedback: In an episode's last experience, the text that each reward gave beside its
            score, by its label. A workflow may add its own.
    """

    tokens: list[int]
    action_mask: list[bool] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finish_reason: str = "eos"
    reward: float | None = None
    id: ExperienceId = field(default_factory=ExperienceId)
    metrics: dict[str, float] = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)
    turn_lengths: list[int] = field(default_factory=list)
    turn_rewards: list[float] = field(default_factory=list)
    scores: dict[str, float | None] = field(default_factory=dict)
    temperature: float | None = None
    routes: bytes = field(default=b"", repr=False)
    images: list[PromptImage] = field(default_factory=list)
    failure: str | None = None
    sampling_masks: bytes = field(default=b"", repr=False)
    feedback: dict[str, str] = field(default_factory=dict)

    @property
    def prompt_ids(self) -> list[int]:
        """The tokens before the first action."""
        if not self.action_mask:
            return self.tokens
        first_action = [*self.action_mask, True].index(True)
        return self.tokens[:first_action]

    @property
    def generated_ids(self) -> list[int]:
        """The actions of all turns."""
        return list(itertools.compress(self.tokens, self.action_mask))

    @property
    def last_turn_ids(self) -> list[int]:
        """The actions of the last turn."""
        length = self.turn_lengths[-1] if self.turn_lengths else 0
        # A sequence usually ends with them, and then the whole mask need not be scanned.
        if length and False not in self.action_mask[-length:]:
            return list(self.tokens[-length:])
        return self.generated_ids[sum(self.turn_lengths[:-1]) :]

    @property
    def action_count(self) -> int:
        return len(self.as_array("logprobs"))

    @property
    def log_probs(self) -> list[float]:
        """Another name for `logprobs`."""
        return self.logprobs

    @property
    def version(self) -> int:
        """The version of the weights that sampled the oldest action."""
        return min(self.versions, default=self.info.get("model_version", 0))

    policy_version = version

    def to_record(self) -> dict[str, Any]:
        """Serializes the experience for another process or for a checkpoint.

        A record holds only built-in types, so it stays readable when a class is renamed.
        """
        record = {}
        for attribute in fields(Experience):
            if attribute.name not in _ARRAY_FORMATS:
                record[attribute.name] = getattr(self, attribute.name)
        record["id"] = tuple(self.id)
        record["images"] = [tuple(image) for image in self.images]
        for name in _ARRAY_FORMATS:
            record[name] = self.as_array(name).tobytes()
        return record

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Experience":
        """Reverses `to_record`.

        The per-token lists stay as bytes until they are first read as attributes. The update
        reads them as arrays, so it never pays for building the lists.
        """
        experience = cls(**record)
        experience.id = ExperienceId(*experience.id)
        experience.images = [PromptImage(*image) for image in experience.images]
        attributes = vars(experience)
        attributes["_bytes"] = {name: attributes.pop(name) for name in _ARRAY_FORMATS}
        return experience

    def as_array(self, name: str) -> np.ndarray:
        """Returns "tokens", "action_mask", "logprobs" or "versions" as a read-only array."""
        item_format = _ARRAY_FORMATS[name]
        values = vars(self).get(name)
        if values is None:
            data = vars(self)["_bytes"][name]
        else:
            data = struct.pack(f"{len(values)}{item_format}", *values)
        return np.frombuffer(data, item_format)

    def materialize_lists(self) -> "Experience":
        """Builds the per-token lists in place, for users' code that reads `vars(experience)`."""
        for name in _ARRAY_FORMATS:
            setattr(self, name, getattr(self, name))
        vars(self).pop("_bytes", None)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A stored pickle may lack these fields, and the class has no default for them.
        vars(self).update({"scores": {}, "images": [], "feedback": {}} | state)

    # A type checker that saw this method would accept any attribute name.
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """Builds a per-token list from its bytes when it is first read."""
            if name not in vars(self).get("_bytes", ()):
                raise AttributeError(f"'Experience' object has no attribute {name!r}")
            return vars(self).setdefault(name, self.as_array(name).tolist())


class Status(NamedTuple):
    """The outcome of a task.

    Attributes:
        ok: False if the task failed.
        metric: The task's metrics, by name.
        message: Why the task failed or, if only some of its episodes did, why the first did.
    """

    ok: bool
    metric: dict[str, float]
    message: str | None = None

    @property
    def is_unusable(self) -> bool:
        """True if the task was skipped because its reward can grade no reply to it."""
        return not self.ok and "unusable" in self.metric


# The status of a task, and the experiences of all its episodes in order.
Result = tuple[Status, list[Experience]]


class Group(NamedTuple):
    """A task and the episodes that were sampled for it.

    Attributes:
        source: The index in `rl.sources` of the source that the task came from, or 0.
        task: The task.
        status: Whether the task succeeded.
        episodes: The experiences of each episode. A failed task usually has none.
    """

    source: int
    task: Task
    status: Status
    episodes: list[list[Experience]]


def split_into_episodes(experiences: Iterable[Experience]) -> list[list[Experience]]:
    """Splits a flat list into episodes. The experiences of an episode must be adjacent."""
    episodes = itertools.groupby(experiences, lambda experience: experience.id[:3])
    return [list(episode) for _, episode in episodes]


def episode_reward(episode: Sequence[Experience]) -> float | None:
    """Returns the sum of an episode's rewards, or None if none of its experiences has one."""
    rewards = [experience.reward for experience in episode if experience.reward is not None]
    return sum(rewards) if rewards else None
