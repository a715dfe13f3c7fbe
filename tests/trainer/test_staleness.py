"""The bound on staleness, through the trainer: in one process, on several ranks, and on Ray."""

import asyncio
import ipaddress
import logging
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
import ranks
import runs
import tiny
import user_code
from marks import on_gpu

from deepspeed_rl import AsyncEngine, Callback, Trainer, VersionedReplayBuffer, VersionManager
from deepspeed_rl.buffer.staleness import StalenessManager


class Event(NamedTuple):
    """A line of the workflow's own log."""

    kind: str  # "start", "end" or "fail"
    group: int  # The group's number in the whole run.
    version: int
    pid: int


def read_events(config):
    events = []
    for line in Path(config["rl"]["workflow_args"]["log"]).read_text().splitlines():
        kind, task, version, pid = line.split()
        batch_id, task_id = task.split(".")
        events.append(
            Event(kind, int(batch_id) * runs.GROUPS_PER_STEP + int(task_id), int(version), int(pid))
        )
    return events


def read_metrics(config):
    return tiny.read_lines(Path(config["rl"]["output_dir"], "metrics.jsonl"))


def read_trained_groups(config):
    """Returns the numbers of the groups in samples.jsonl, which the workflow's rewards encode."""
    groups = []
    for row in tiny.read_lines(Path(config["rl"]["output_dir"], "samples.jsonl")):
        if row["run"] == 0:
            batch_id, task_id = divmod(int(row["reward"]), 100)
            groups.append(batch_id * runs.GROUPS_PER_STEP + task_id)
    return groups


def assert_the_bound_holds(config, allows_reruns=False):
    rl = config["rl"]
    max_staleness = rl["max_staleness"]
    limit = rl.get("max_concurrent_rollouts")
    events = read_events(config)
    starts = [event for event in events if event.kind == "start"]
    failed = {event.group for event in events if event.kind == "fail"}
    start_versions = {}
    for event in starts:
        if event.group not in failed:
            start_versions.setdefault(event.group, event.version)

    # Every group that has not failed is trained on once, the oldest first.
    assert read_trained_groups(config) == sorted(start_versions)
    assert len(start_versions) == runs.GROUPS_PER_STEP * rl["steps"]
    if not allows_reruns:
        starts_by_group = Counter(event.group for event in starts)
        assert max(starts_by_group.values()) <= rl["sampling"]["n_samples_per_prompt"]

    metrics = read_metrics(config)
    assert sum(row["tasks/failed"] for row in metrics) == len(failed)
    for row in metrics:
        assert 0 <= row["staleness/max"] <= max_staleness
        assert row["logprob_gap"] is None or row["logprob_gap"] < 1e-4

    for version in 0, 1:
        num_started = sum(start <= version for start in start_versions.values())
        assert 0 < num_started <= (max_staleness + version + 1) * runs.GROUPS_PER_STEP
        if not limit and not failed:
            # Nothing holds groups back, so a new version starts new ones.
            assert num_started > version * (max_staleness + 1) * runs.GROUPS_PER_STEP

    if limit:
        running_episodes = Counter()
        for event in events:
            running_episodes[event.group] += 1 if event.kind == "start" else -1
            assert sum(count > 0 for count in running_episodes.values()) <= limit


def test_admissions_run_ahead_by_the_staleness_and_replace_dropped_groups():
    admissions = StalenessManager(groups_per_step=8, max_staleness=1, steps=3)
    assert admissions.admit(0) == range(16)
    assert not admissions.admit(0)
    assert admissions.take_oldest(8) == range(8)
    admissions.drop()
    assert admissions.admit(0) == range(16, 17)
    assert admissions.admit(1) == range(17, 25)
    # No step would train on further groups.
    assert not admissions.admit(2)


@pytest.mark.slow
@pytest.mark.parametrize("max_staleness", [0, 1, 4])
@pytest.mark.parametrize(("seed", "failures", "limit"), [(0, 0, None), (1, 0.3, None), (2, 0.2, 5)])
def test_every_task_is_trained_once_or_counted(
    project, tmp_path, max_staleness, seed, failures, limit
):
    folder = tmp_path / "run"
    config = runs.make_staleness_config(
        project, folder, max_staleness, seed, failures=failures, longest=0.05
    )
    config["rl"]["max_concurrent_rollouts"] = limit
    Trainer(config).train()
    assert_the_bound_holds(config)
    if not limit and not failures:
        assert max(row["staleness/max"] for row in read_metrics(config)) == max_staleness


@pytest.mark.slow
@pytest.mark.parametrize("num_ranks", [on_gpu(2), 3])
def test_on_several_ranks(project, tmp_path, num_ranks):
    configs = []
    for max_staleness in 0, 1, 4:
        folder = tmp_path / f"run {max_staleness}"
        configs.append(runs.make_staleness_config(project, folder, max_staleness, longest=0.05))
    limited = runs.make_staleness_config(project, tmp_path / "limited", 1, failures=0.2)
    limited["rl"]["max_concurrent_rollouts"] = 2
    configs.append(limited)
    for config in configs:
        config["zero_optimization"] |= {"stage": 3, "stage3_param_persistence_threshold": 0}
        config["rl"]["rollout"] = {"new_tokens_per_chunk": 4}
    ranks.train(num_ranks, *configs)

    for config in configs:
        assert_the_bound_holds(config)
        sampling_processes = {event.pid for event in read_events(config)}
        assert len(sampling_processes) == (2 if config is limited else num_ranks)


@pytest.fixture(scope="module")
def ray():
    """A local Ray cluster, which all tests on Ray share."""
    from deepspeed_rl.integrations.ray.runners import import_ray, start_ray

    try:
        ray = import_ray(None)
    except ValueError:
        pytest.skip("needs Ray")
    start_ray(None)
    yield ray
    ray.shutdown()


@pytest.mark.slow
@pytest.mark.xdist_group("ray")
class TestOnRay:
    @pytest.mark.parametrize(("max_staleness", "runners"), [(0, 1), (1, 3), (2, 2), (4, 2)])
    def test_a_dead_runner_is_replaced_and_its_tasks_run_again(
        self, ray, project, tmp_path, max_staleness, runners
    ):
        # A task of the last step kills its runner.
        last_batch = max_staleness + 2
        folder = tmp_path / "run"
        config = runs.make_staleness_config(
            project, folder, max_staleness, longest=0.05, fatal=f"{last_batch}.3"
        )
        config["rl"]["ray"] = {"runners": runners}
        Trainer(config).train()

        assert_the_bound_holds(config, allows_reruns=True)
        events = read_events(config)
        assert runners <= len({event.pid for event in events}) <= runners + 1
        fatal_group = last_batch * runs.GROUPS_PER_STEP + 3
        assert len({event.pid for event in events if event.group == fatal_group}) == 2

    def test_the_samples_and_a_users_reward_are_those_of_a_local_run(self, ray, config, tmp_path):
        Trainer(config).train()
        config["rl"] |= {"ray": {"runners": 1}, "output_dir": str(tmp_path / "on ray")}
        Trainer(config).train()
        local_samples = (tmp_path / "run/samples.jsonl").read_text()
        assert len(local_samples.splitlines()) == 36
        assert (tmp_path / "on ray/samples.jsonl").read_text() == local_samples

    def test_oversampling_cancels_the_extra_groups_in_their_actors(self, ray, config, tmp_path):
        async def workflow(task, model):
            marker = tmp_path / f"running {task.batch_id}"
            await asyncio.gather(*(each.generate(task.prompt_ids) for each in model.repeats))
            if task.batch_id:
                marker.touch()
                try:
                    await asyncio.Event().wait()
                finally:
                    marker.rename(tmp_path / f"cancelled {task.batch_id}")
            while len(list(tmp_path.glob("running *"))) < 2:
                await asyncio.sleep(0.01)
            return [each.experiences(run) for run, each in enumerate(model.repeats)]

        class Check(Callback):
            def on_rollout(self, state, experiences):
                tiny.wait_until(lambda: len(list(tmp_path.glob("cancelled *"))) == 2)

        workflow.repeatable = True
        config["rl"] |= {"ray": {"runners": 1}, "steps": 1, "prompts_per_step": 1, "reward": None}
        config["rl"]["algorithm"] = {"dynamic_sampling": True, "oversampling": True}
        (metrics,) = Trainer(config, workflow=workflow, callbacks=[Check()]).train()
        assert metrics["tasks/aborted"] == 2

    def test_a_reward_sees_a_callbacks_change_and_a_copy_of_its_environment(
        self, ray, config, chat_model, tmp_path
    ):
        class Env:
            def reset(self, **_):
                self.state = {"lock": threading.Lock(), "count": 2}

            def hint(self) -> str:
                return "Wait."

        class Curriculum(Callback):
            level = 0

            def on_step(self, state):
                self.level += 10

            def score(self, completions):
                return [self.level] * len(completions)

        log = tmp_path / "actor.log"

        def count(completions, environments, password):
            # The actor's log must hide a secret too.
            package_logger = logging.getLogger("deepspeed_rl")
            package_logger.addHandler(logging.FileHandler(log))
            package_logger.warning("Cannot log in with %s.", password)
            package_logger.handlers.pop().close()
            return [env.state["count"] for env in environments]

        config["rl"] |= {"model": chat_model, "data": {}, "reward": None, "reward_workers": 1}
        config["rl"] |= {"ray": {"runners": 1}, "steps": 2, "prompts_per_step": 1}
        curriculum = Curriculum()
        rewards = [curriculum.score, {"name": count, "args": {"password": "open-sesame"}}]
        objects = {"env": Env, "reward": rewards, "callbacks": [curriculum]}
        history = Trainer(config, data=[{"prompt": "?"}], **objects).train()
        assert [metrics["reward/mean"] for metrics in history] == [2, 12]
        assert set(log.read_text().splitlines()) == {"Cannot log in with <hidden>."}

    def test_an_environments_state_survives_a_resume_and_its_runners_death(
        self, ray, project, tmp_path
    ):
        env = {
            "id": f"{user_code.__file__}:CountsEpisodes",
            "args": {"marker": str(tmp_path / "died"), "fatal": 10},
            "pool_size": 1,
        }
        config = runs.make_resumable_config(
            project, tmp_path / "run", 0, 1, env=env, data={}, reward=None, prompts_per_step=1
        )
        Trainer(config).train()
        Trainer(runs.with_rl_keys(config, steps=3, ray={"runners": 1})).train()
        assert (tmp_path / "died").exists()
        history = Trainer(runs.with_rl_keys(config, steps=4)).train()
        # Each step has four episodes.
        assert [row["reward/mean"] for row in history] == [2.5, 6.5, 10.5, 14.5]

    def test_a_buffer_and_a_version_manager_as_actors(self, ray, tokenizer):
        versions = ray.remote(VersionManager).options(num_cpus=0).remote(4)
        buffer = ray.remote(VersionedReplayBuffer).options(num_cpus=0).remote(10, 1, versions)
        engine = AsyncEngine(None, buffer, versions, "stub", tokenizer=tokenizer)
        for _ in range(2):
            asyncio.run(engine.rollout([{"input_ids": [5], "gt_ids": tokenizer.encode("42")}] * 2))
            ray.get(versions.increment.remote())
        experiences = ray.get(buffer.pop.remote(9))
        assert [(each.version, each.reward) for each in experiences] == [(5, 1)] * 2

        ray.kill(buffer)
        with pytest.raises(RuntimeError, match="did not take 1 experiences"):
            asyncio.run(engine.rollout([{"input_ids": [5]}]))

    def test_its_services_stay_on_loopback(self, ray):
        addresses = []
        for process in psutil.Process().children(recursive=True):
            # Ray may end an idle worker at any time.
            with suppress(psutil.NoSuchProcess):
                for connection in process.net_connections():
                    if connection.status == psutil.CONN_LISTEN:
                        addresses.append(ipaddress.ip_address(connection.laddr.ip))
        assert addresses
        for address in addresses:
            assert (getattr(address, "ipv4_mapped", None) or address).is_loopback, address
