"""An oracle for every preset: plain PyTorch, one sequence at a time, for single turns under SGD."""

import copy
import statistics
from pathlib import Path

import plain_grpo
import tiny
import torch
from torch.distributions import Categorical, kl_divergence
from transformers import AutoTokenizer

PRESETS = ("grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo", "reinforce_pp", "ppo", "distill")
DEFAULT_AVERAGES = {"dr_grpo": "constant", "gspo": "sequence"}
DIVERGENCES = {"forward_kl": 0, "reverse_kl": 1}
CRITIC_LR = 0.02
VALUE_CLIP = 0.5


class PlainTrainer:
    """Trains `model` on rows of samples.jsonl. Lists hold one tensor [tokens] for each row."""

    def __init__(self, config, model):
        self.rl = config["rl"]
        self.algorithm = self.rl["algorithm"]
        self.name = self.algorithm.get("name", "grpo")
        assert self.name in PRESETS, "The oracle has no formula for this preset."
        self.kl_in_loss = self.algorithm.get("kl_coef", 0)
        self.kl_in_reward = 0
        if self.algorithm.get("kl_in") == "reward":
            self.kl_in_reward = self.kl_in_loss
            self.kl_in_loss = 0

        self.tokenizer = AutoTokenizer.from_pretrained(self.rl["model"])
        self.model = model
        self.reference = copy.deepcopy(model)
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.SGD(trainable, **config["optimizer"]["params"])
        self.beta = DIVERGENCES.get(
            self.algorithm.get("divergence"), self.algorithm.get("divergence")
        )
        if "teacher" in self.algorithm:
            self.teacher = plain_grpo.load(self.algorithm["teacher"])
        if self.name == "ppo":
            self.critic = plain_grpo.load(self.rl["model"]).base_model
            self.value_head = torch.nn.Linear(self.critic.config.hidden_size, 1)
            torch.nn.init.zeros_(self.value_head.weight)
            torch.nn.init.zeros_(self.value_head.bias)
            parameters = [*self.critic.parameters(), *self.value_head.parameters()]
            self.critic_optimizer = torch.optim.SGD(parameters, lr=CRITIC_LR)

    def train_step(self, rows):
        """Returns the metrics that the step should have logged."""
        metrics = {"value/error": 0.0}
        with torch.no_grad():
            old = [self.compute_logprobs(self.model, row) for row in rows]
            reference = [self.compute_logprobs(self.reference, row) for row in rows]
            returns = []
            for i, row in enumerate(rows):
                kl_to_go = (old[i] - reference[i]).flip(0).cumsum(0).flip(0)
                returns.append((row["reward"] or 0) - self.kl_in_reward * kl_to_go)
            advantages = self.compute_advantages(rows, returns, old)
        if self.name == "ppo":
            # With gamma and lambda at 1, the advantage is the critic's error.
            metrics["value/error"] = torch.cat(advantages).square().mean().item()
            self.train_critic(rows, returns)

        if rows[0]["step"] <= self.algorithm.get("critic", {}).get("warmup_steps", 0):
            return metrics | {"loss": 0.0}
        update_losses = []
        for indices in self.list_mini_batches(rows):
            losses = []
            for i in indices:
                losses.append(self.compute_loss(rows[i], advantages[i], old[i], reference[i]))
            update_losses.append(take_step(self.optimizer, self.average(losses)))
        return metrics | {"loss": statistics.fmean(update_losses)}

    def compute_advantages(self, rows, returns, old):
        if self.name == "ppo":
            return [returns[i] - self.compute_values(row) for i, row in enumerate(rows)]
        if self.name == "distill" and self.beta is not None:
            return [0] * len(rows)
        if self.name == "distill":
            return [self.compute_logprobs(self.teacher, row) - old[i] for i, row in enumerate(rows)]
        if self.name == "reinforce_pp":
            all_returns = torch.cat(returns)
            return [(each - all_returns.mean()) / (all_returns.std() + 1e-6) for each in returns]

        totals = torch.stack([each[0] for each in returns]).view(self.rl["prompts_per_step"], -1)
        centered = totals - totals.mean(1, keepdim=True)
        if self.name == "dr_grpo":
            return centered.flatten()
        if self.name == "rloo":
            group_size = totals.shape[1]
            return centered.flatten() * group_size / (group_size - 1)
        return (centered / (totals.std(1, keepdim=True) + 1e-6)).flatten()

    def compute_loss(self, row, advantage, old, reference):
        logprobs = self.compute_logprobs(self.model, row)
        log_ratio = logprobs - old
        clip_range = (0.8, 1.2)
        if self.name == "gspo":
            log_ratio = log_ratio.mean().expand_as(logprobs)
            clip_range = (1 - 3e-4, 1 + 4e-4)
        ratio = log_ratio.exp()
        if self.name == "cispo":
            loss = -ratio.clamp(max=5).detach() * advantage * logprobs
        else:
            loss = -torch.minimum(ratio * advantage, ratio.clamp(*clip_range) * advantage)

        k3 = (reference - logprobs).exp() - 1 + logprobs - reference
        loss = loss + self.kl_in_loss * k3
        if self.beta is not None:
            # A teacher reads an id that it lacks as its last one.
            last_id = self.teacher.config.vocab_size - 1
            ids = [min(each, last_id) for each in row["completion_ids"]]
            teacher_logits = self.forward(self.teacher, row | {"completion_ids": ids}).detach()
            divergence = compute_divergence(
                self.forward(self.model, row), teacher_logits, self.beta
            )
            loss = loss + self.algorithm.get("teacher_weight", 1) * divergence
        if "entropy_coef" in self.algorithm:
            distribution = Categorical(logits=self.forward(self.model, row))
            loss = loss - self.algorithm["entropy_coef"] * distribution.entropy()
        return loss

    def train_critic(self, rows, returns):
        with torch.no_grad():
            old_values = [self.compute_values(row) for row in rows]
        for indices in self.list_mini_batches(rows):
            losses = []
            for i in indices:
                values = self.compute_values(rows[i])
                clipped = values.clamp(old_values[i] - VALUE_CLIP, old_values[i] + VALUE_CLIP)
                error = torch.maximum((values - returns[i]) ** 2, (clipped - returns[i]) ** 2)
                losses.append(error / 2)
            take_step(self.critic_optimizer, self.average(losses))

    def list_mini_batches(self, rows):
        size = len(rows) // self.algorithm.get("updates", 1)
        one_epoch = [range(first, first + size) for first in range(0, len(rows), size)]
        return one_epoch * self.algorithm.get("epochs", 1)

    def average(self, losses):
        kind = self.algorithm.get("average", DEFAULT_AVERAGES.get(self.name, "token"))
        if kind == "sequence":
            return torch.stack([loss.mean() for loss in losses]).mean()
        if kind == "token":
            return torch.cat(losses).mean()
        return torch.cat(losses).sum() / (len(losses) * self.rl["sampling"]["max_new_tokens"])

    def forward(self, model, row):
        """Returns the model's first output at the position before each sampled token."""
        prompt = self.tokenizer.encode(row["prompt"])
        output = model(torch.tensor([prompt + row["completion_ids"]]))[0]
        return output[0, len(prompt) - 1 : -1]

    def compute_logprobs(self, model, row):
        tokens = row["completion_ids"]
        return self.forward(model, row).log_softmax(1)[range(len(tokens)), tokens]

    def compute_values(self, row):
        return self.value_head(self.forward(self.critic, row))[:, 0]


def compute_divergence(logits, teacher_logits, beta):
    """Returns [tokens], over the ids that both models have."""
    ids = min(logits.shape[1], teacher_logits.shape[1])
    student = Categorical(logits=logits[:, :ids])
    teacher = Categorical(logits=teacher_logits[:, :ids])
    if beta == 0:
        return kl_divergence(teacher, student)
    if beta == 1:
        return kl_divergence(student, teacher)
    mixture = Categorical(probs=(1 - beta) * student.probs + beta * teacher.probs)
    return beta * kl_divergence(teacher, mixture) + (1 - beta) * kl_divergence(student, mixture)


def take_step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def replay(config, model):
    """Trains `model` on a run's logged samples. Returns the metrics that each step should have."""
    trainer = PlainTrainer(config, model)
    return [trainer.train_step(rows) for rows in plain_grpo.read_steps(config)]


def assert_run_matches(config, model=None, final=None):
    """Checks a finished run's metrics and final weights against the oracle.

    Args:
        model: The model as the run found it, which gets trained. By default it is `rl.model`.
        final: The model that the run has made. By default it is loaded from `final/`.
    """
    folder = Path(config["rl"]["output_dir"])
    model = model or plain_grpo.load(config["rl"]["model"])
    final = final or plain_grpo.load(folder / "final")
    before = copy.deepcopy(model.state_dict())

    metrics = tiny.read_lines(folder / "metrics.jsonl")
    for logged, expected in zip(metrics, replay(config, model), strict=True):
        assert logged["logprob_gap"] < 1e-4
        actual = {"loss": logged["loss"], "value/error": logged.get("value/error", 0.0)}
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)

    after = final.state_dict()
    changes = {name: weight - before[name] for name, weight in model.state_dict().items()}
    assert any(change.any() for change in changes.values())
    for name, change in changes.items():
        # Weights in 4 bits are stored as bytes, which have no norm.
        error = (after[name] - before[name] - change).float()
        # A weight that should not change must stay exactly as it was.
        tolerance = 2e-3 * change.float().norm() + 1e-6 * change.any()
        assert error.norm() <= tolerance, name
