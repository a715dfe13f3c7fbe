"""The curriculum, users' samplers and pass_rates.jsonl."""

import csv
import json
import re
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import ranks
import runs
import tiny

from deepspeed_rl import Trainer
from deepspeed_rl.config.reading import read_config
from deepspeed_rl.config.settings import CurriculumSettings
from deepspeed_rl.curriculum.sampler import Candidate, GroupResult
from deepspeed_rl.curriculum.skipping import Curriculum
from deepspeed_rl.curriculum.task_stream import SampledTaskStream
from deepspeed_rl.distributed import collectives
from deepspeed_rl.errors import InputError
from deepspeed_rl.seeds import derive_seed
from deepspeed_rl.types import Experience, Group, Status

FILTER, CSV_FILTER, SAMPLER = re.findall(
    r"```python\n(.*?)```", (tiny.ROOT / "docs/curriculum.md").read_text(), re.S
)
USER_CODE = f"""
import json, os
{SAMPLER}

def by_kind(completions, kind, prompts):
    rewards = [
        {{"easy": 1.0, "hard": 0.25}}.get(each, sum(map(ord, text)) % 3 / 2)
        for each, text in zip(kind, completions)
    ]
    if log := os.getenv("reward_log"):
        with open(log, "a") as file:
            file.writelines(json.dumps(pair) + "\\n" for pair in zip(prompts, rewards))
    return rewards

class ByRank:
    def choose(self, candidate):
        return int(os.environ["RANK"])
"""
KINDS = ["easy", "hard", "mixed"]
ROWS = [{"prompt": f"{number}=", "kind": KINDS[number % 3]} for number in range(6)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" if row else "\n" for row in rows))
    return str(path)


@pytest.fixture
def config(project, tmp_path):
    (tmp_path / "mine.py").write_text(USER_CODE)
    return runs.make_resumable_config(
        project,
        tmp_path / "run",
        stage=0,
        steps=5,
        data={"train": write_rows(tmp_path / "train.jsonl", ROWS)},
        reward=f"{tmp_path / 'mine.py'}:by_kind",
        sampling={"max_new_tokens": 3, "n_samples_per_prompt": 3},
    )


def read_pass_rates(config):
    return tiny.read_lines(Path(config["rl"]["output_dir"], "pass_rates.jsonl"))


def open_stream(config, **objects):
    job = Trainer(config, **objects)._job
    collectives.init_process_group(tiny.DEVICE)
    return SampledTaskStream(job.config.rl, job.sources, job.sampler)


def finish_batch(stream, drawn):
    """Gives each group the rewards of its row's kind, without a model."""
    groups = []
    for source, task in drawn:
        rewards = {"easy": [1, 1], "hard": [0, 0], "mixed": [0, 1]}[task.row["kind"]]
        episodes = [[Experience([], reward=reward)] for reward in rewards]
        groups.append(Group(source, task, Status(True, {}), episodes))
    return stream.finish_batch(groups, lambda group: group.task.row["kind"] == "mixed")


def test_the_chance_of_a_skip_grows_to_its_limit_and_signal_resets_it():
    curriculum = Curriculum(CurriculumSettings())

    def record(passed, ok=True):
        curriculum.update([GroupResult("a", 9, 1, ok, [], passed, len(set(passed)) > 1)])
        return curriculum.compute_skip_chance("a", 9)

    assert [record([False]) for _ in range(5)] == [0.5, 0.75, 0.875, 0.9375, 0.95]
    assert {record([False]) for _ in range(300)} == {0.95}
    assert record([True, False]) == 0
    assert record([True]) == 0.75
    assert record([], ok=False) == 0.75
    assert curriculum.compute_skip_chance("a", 8) == curriculum.compute_skip_chance("b", 9) == 0
    candidates = [Candidate("a", 9, {}, None, 1, derive_seed(each)) for each in range(4000)]
    assert list(map(curriculum.choose, candidates)).count(9) == pytest.approx(1000, abs=90)


def test_each_source_keeps_its_share_and_every_row_comes_back(config, tmp_path):
    rl = config["rl"]
    mixed = {"name": "mixed", "data": rl.pop("data"), "reward": rl.pop("reward")}
    easy_data = {"train": write_rows(tmp_path / "easy.jsonl", ROWS[::3]), "stream": True}
    easy = mixed | {"name": "easy", "weight": 2, "data": easy_data}
    stream = open_stream(runs.with_rl_keys(config, sources=[mixed, easy], curriculum=True))
    counts = Counter()
    skipped = 0
    for _ in range(200):
        drawn = [stream.draw() for _ in range(3)]
        assert [source for source, _ in drawn] == [1, 0, 1]
        counts[drawn[1][1].prompt] += 1
        skipped += finish_batch(stream, drawn)["tasks/skipped"]
    assert skipped == sum(stream.position.rows) - 600
    for row in ROWS:
        assert counts[row["prompt"]] in (range(70, 100) if row["kind"] == "mixed" else range(2, 16))


def test_a_group_that_is_drawn_again_keeps_its_row(config):
    stream = open_stream(runs.with_rl_keys(config, curriculum={"skip_easy": 1, "skip_hard": 1}))
    examined = [stream.draw() for _ in ROWS]
    position = stream.position
    aborted = [stream.draw() for _ in ROWS]
    finish_batch(stream, examined)
    stream.position = position
    assert [stream.draw() for _ in ROWS] == aborted
    assert sum(stream.draw()[1].row["kind"] == "mixed" for _ in range(30)) > 22


def test_a_long_file_of_pass_rates_waits_for_enough_new_groups(config, tmp_path):
    datasets = pytest.importorskip("datasets")
    dataset = datasets.Dataset.from_list(ROWS * 25)
    stream = open_stream(runs.with_rl_keys(config, curriculum={"max_skip": 0}), data=dataset)
    (tmp_path / "run").mkdir()
    written_groups = []
    for num_groups, may_wait in (150, True), (1, True), (1, True), (1, False):
        finish_batch(stream, [stream.draw() for _ in range(num_groups)])
        stream.write_pass_rates(may_wait)
        written_groups.append(sum(rate["groups"] for rate in read_pass_rates(config)))
    assert written_groups == [150, 150, 152, 153]
    easy = {rate["index"] for rate in read_pass_rates(config) if rate["pass_rate"] == 1}
    harder = dataset.filter(lambda _, index: index not in easy, with_indices=True)
    assert Counter(harder["kind"]) == {"hard": 50, "mixed": 50}


@pytest.mark.slow
@pytest.mark.parametrize("is_stream", [False, True])
def test_pass_rates_are_the_rewards_own_and_index_the_users_files(
    config, tmp_path, monkeypatch, is_stream
):
    monkeypatch.setenv("reward_log", str(tmp_path / "rewards.jsonl"))
    monkeypatch.chdir(tmp_path)
    too_long = {"prompt": "1" * 20, "kind": "easy"}
    write_rows(tmp_path / "train.jsonl", [None, ROWS[1], too_long, None, ROWS[0], ROWS[2]])
    (tmp_path / "a, b.csv").write_text("prompt,kind\n3=,easy\n\n,\n4=,hard\n")
    (tmp_path / "c.json").write_text(json.dumps(ROWS[5:], indent=1))
    files = ["train.jsonl", "a, b.csv", "c.json"]
    data = {"train": files, "overlong": "skip", "max_prompt_tokens": 9, "stream": is_stream}
    config["rl"] |= {"data": data, "curriculum": True, "output_dir": "runs/default"}
    config["rl"] |= {"algorithm": {"dynamic_sampling": True}, "eval": {"pass_reward": 0.5}}
    config["rl"] |= {"steps": 2, "checkpoint": {"keep": 0}}
    Trainer(config).train()

    rewards = defaultdict(list)
    for prompt, reward in tiny.read_lines("rewards.jsonl"):
        rewards[prompt].append(reward)
    locations = {
        "1=": (0, "train.jsonl", 0, 2),
        "0=": (2, "train.jsonl", 2, 5),
        "2=": (3, "train.jsonl", 3, 6),
        "3=": (4, "a, b.csv", 0, 2),
        "4=": (5, "a, b.csv", 1, 5),
        "5=": (6, "c.json", 0, None),
    }
    rates = read_pass_rates(config)
    for rate, (prompt, location) in zip(rates, locations.items(), strict=True):
        values = rewards[prompt]
        groups = [values[start : start + 3] for start in range(0, len(values), 3)]
        assert (rate["index"], rate["file"], rate["row"], rate["line"]) == location
        assert (rate["groups"], rate["samples"]) == (len(groups), len(values))
        assert rate["no_signal"] == sum(len(set(group)) == 1 for group in groups)
        assert rate["mean_reward"] == sum(values) / len(values)
        assert rate["pass_rate"] == sum(value >= 0.5 for value in values) / len(values)
        assert rate["last_pass_rate"] == sum(value >= 0.5 for value in groups[-1]) / 3
    exec(FILTER, {})
    kept = [json.loads(line) for line in Path("harder.jsonl").read_text().splitlines() if line]
    assert kept == [ROWS[1], too_long, ROWS[2]]


def test_the_documented_filters_keep_files_of_one_name_apart_and_read_whole_csv_rows(
    config, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "more").mkdir()
    write_rows(tmp_path / "more/train.jsonl", ROWS[2:])
    Path("train.csv").write_text(
        'prompt,kind,note\n6=,easy,"a\nb"\n,,\n7=,hard,"c\n\nd"\n8=,easy,e\n'
    )
    data = {"train": ["train.jsonl", "more/train.jsonl", "train.csv"]}
    config["rl"] |= {"data": data, "curriculum": True, "output_dir": "runs/default"}
    stream = open_stream(config)
    finish_batch(stream, [stream.draw() for _ in range(13)])
    Path("runs/default").mkdir(parents=True)
    stream.write_pass_rates()
    exec(FILTER + CSV_FILTER, {})
    assert tiny.read_lines("harder.jsonl") == [row for row in ROWS if row["kind"] != "easy"]
    with open("harder.csv", newline="") as file:
        assert list(csv.reader(file))[1:] == [["", "", ""], ["7=", "hard", "c\n\nd"]]


def choose_variant(config, name):
    sampler = config["rl"]["reward"].replace("by_kind", "RetryHard")
    dynamic = {"dynamic_sampling": True, "max_sampling_tries": 2, "oversampling": True}
    variants = {
        "curriculum": {"curriculum": True, "algorithm": dynamic},
        "stale curriculum": {"curriculum": True, "max_staleness": 1},
        "stale sampler": {"sampler": sampler, "max_staleness": 1},
    }
    return runs.with_rl_keys(config, **variants[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["curriculum", "stale curriculum", "stale sampler"])
def test_a_resumed_run_equals_an_unbroken_one(config, name):
    config = choose_variant(config, name)
    # Timing decides which weights sample a stale token, so the weights stay as they are.
    if "stale" in name:
        config["optimizer"]["params"]["lr"] = 0
    config["rl"] |= {"steps": 7, "checkpoint": {"every": 4}}
    whole = config
    history, config = runs.train_and_copy(whole, 5)
    Trainer(config).train()
    assert read_pass_rates(config) == read_pass_rates(whole)
    assert read_replies(config) == read_replies(whole)
    if "stale" not in name:
        assert ranks.outcome_without_work(config) == ranks.outcome_without_work(whole)
    if "curriculum" in name:
        assert sum(row["tasks/skipped"] for row in history[4:]) > 0
    else:
        # In the usual order, 21 groups would visit each row 3 or 4 times.
        assert {rate["groups"] for rate in read_pass_rates(config)} - {3, 4}


def read_replies(config):
    samples = tiny.read_lines(Path(config["rl"]["output_dir"], "samples.jsonl"))
    return [(sample["step"], sample["prompt"], sample["completion"]) for sample in samples]


def train_then_disagree(config, disagreeing):
    Trainer(config).train()
    with pytest.raises(InputError, match="ByRank has chosen other rows on rank 1"):
        Trainer(disagreeing).train()


@pytest.mark.slow
def test_two_ranks_choose_the_rows_of_one_and_must_agree(config, tmp_path):
    disagreeing = runs.with_rl_keys(
        config, sampler=f"{tmp_path / 'mine.py'}:ByRank", output_dir=str(tmp_path / "other")
    )
    config = runs.with_rl_keys(choose_variant(config, "curriculum"), steps=3)
    whole = runs.in_second_folder(config)
    Trainer(whole).train()
    ranks.succeed(ranks.Ranks(2, train_then_disagree, config, disagreeing))
    assert read_pass_rates(config) == read_pass_rates(whole)
    assert read_replies(config) == read_replies(whole)


TOO_LONG = ["rl.data.overlong=skip", "rl.data.max_prompt_tokens=5"]


class Returns:
    def __init__(self, answer):
        self.answer = answer

    def choose(self, candidate):
        return self.answer


class Forgets(Returns):
    def update(self, results):
        pass


class Unpicklable(Forgets):
    def state_dict(self):
        return (each for each in ())

    def load_state_dict(self, state):
        pass


class WrongSignature:
    def choose(self):
        return 0


@pytest.mark.parametrize(
    ("sampler", "overrides", "message"),
    [
        (len, [], "has no method choose"),
        (Returns, [], "needs arguments"),
        (WrongSignature, [], "must take one argument"),
        (Forgets(0), [], "needs both state_dict"),
        (Unpicklable(0), [], "cannot be saved"),
        (Returns(True), [], "as an int, or None"),
        (Returns(-1), [], "the indices are 0 to 5"),
        (Returns(None), [], "no usable row of this run in 10060 tries"),
        (Returns(0), TOO_LONG, "Row 0, which it has chosen, is too long"),
        (Returns(3), ["rl.data.stream=true"], "a stream is read in its order"),
        (Returns(0), ["rl.curriculum=true"], "would both choose"),
        (None, ["rl.curriculum=true", "rl.curriculum.max_skip=1"], r"lie in \[0, 0.99\]"),
        (
            None,
            ["rl.curriculum=true", "rl.algorithm.name=ppo", "rl.sampling.n_samples_per_prompt=1"],
            "rl.curriculum compares the samples",
        ),
    ],
)
def test_a_wrong_sampler_is_refused_with_its_cause(config, sampler, overrides, message):
    write_rows(Path(config["rl"]["data"]["train"]), [ROWS[0] | {"prompt": "1" * 9}, *ROWS[1:]])
    with pytest.raises(InputError, match=message):
        open_stream(read_config(config, overrides), sampler=sampler).draw()
