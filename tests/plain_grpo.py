"""An oracle: GRPO in plain PyTorch, one sequence at a time, with nothing packed or skipped."""

import copy
import itertools
from pathlib import Path

import tiny
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    MinPLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

RESTRICTIONS = {"top_k", "top_p", "min_p", "suppress_tokens", "min_new_tokens"}


def load(folder):
    model = AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", dtype=torch.float32
    )
    return model.eval()


def split_by(rows, *keys):
    """Splits consecutive rows into lists that agree in these keys."""
    runs = itertools.groupby(rows, lambda row: [row[key] for key in keys])
    return [list(run) for _, run in runs]


def read_steps(config):
    """Returns the rows of samples.jsonl, as one list for each step."""
    return split_by(tiny.read_lines(Path(config["rl"]["output_dir"], "samples.jsonl")), "step")


def find_kept(logits, sampling, index_in_turn):
    """Returns [actions, vocabulary]: True for what transformers' own processors would keep."""
    logits = logits.detach() / sampling.get("temperature", 1.0)
    logits[:, sampling.get("suppress_tokens", [])] = -torch.inf
    is_early = torch.as_tensor(index_in_turn) < sampling.get("min_new_tokens", 0)
    for eos_id in sampling.get("eos_token_ids", [tiny.EOS]):
        logits[is_early, eos_id] = -torch.inf
    warpers = {"top_k": TopKLogitsWarper, "top_p": TopPLogitsWarper, "min_p": MinPLogitsWarper}
    for key, warper in warpers.items():
        if key in sampling:
            logits = warper(sampling[key])(None, logits)
    return logits > -torch.inf


def compute_log_masses(model, sampler, tokenizer, episode, sampling):
    """Returns the log of the model's probability of what `sampler` could draw at each action."""
    parts = []
    for row in episode:
        if "tokens" in row:
            tokens = row["tokens"]
            action_mask = row["action_mask"]
        else:
            prompt = tokenizer.encode(row["prompt"])
            tokens = prompt + row["completion_ids"]
            action_mask = [False] * len(prompt) + [True] * len(row["completion_ids"])
        turns = [list(run) for is_action, run in itertools.groupby(action_mask) if is_action]
        index_in_turn = [index for turn in turns for index in range(len(turn))]
        ids = torch.tensor([tokens[:-1]])
        is_action = torch.tensor(action_mask[1:], dtype=torch.bool)
        is_kept = find_kept(sampler(ids).logits[0, is_action], sampling, index_in_turn)
        logits = model(ids).logits[0, is_action] / sampling.get("temperature", 1.0)
        parts.append(logits.log_softmax(1).masked_fill(~is_kept, -torch.inf).logsumexp(1))
    return torch.cat(parts)


def compute_logprobs(model, tokenizer, episode, temperature):
    """Returns the log-probabilities of the sampled tokens of an episode's rows."""
    parts = []
    for row in episode:
        if "tokens" in row:
            # A workflow's row has all tokens of all its turns, and a mask.
            logprobs = tiny.plain_logprobs(model, row["tokens"][:1], row["tokens"][1:], temperature)
            parts.append(logprobs[torch.tensor(row["action_mask"][1:], dtype=torch.bool)])
        else:
            prompt = tokenizer.encode(row["prompt"])
            parts.append(tiny.plain_logprobs(model, prompt, row["completion_ids"], temperature))
    return torch.cat(parts)


def compute_advantages(episodes, num_groups):
    totals = []
    for episode in episodes:
        totals.append(sum(row["reward"] or 0 for row in episode))
    rewards = torch.tensor(totals, dtype=torch.float64).view(num_groups, -1)
    centered = rewards - rewards.mean(1, keepdim=True)
    return (centered / (rewards.std(1, keepdim=True) + 1e-6)).flatten().tolist()


def replay(config):
    """Trains on a run's logged samples. Returns the model, and each step's [loss, grad norm]."""
    rl = config["rl"]
    model = load(rl["model"])
    tokenizer = AutoTokenizer.from_pretrained(rl["model"])
    optimizer_class = getattr(torch.optim, config["optimizer"]["type"])
    optimizer = optimizer_class(model.parameters(), weight_decay=0, **config["optimizer"]["params"])
    temperature = rl["sampling"].get("temperature", 1.0)
    max_norm = config["gradient_clipping"] or torch.inf

    def score(episode, sampler):
        logprobs = compute_logprobs(model, tokenizer, episode, temperature)
        if sampler is None:
            return logprobs
        return logprobs - compute_log_masses(model, sampler, tokenizer, episode, rl["sampling"])

    history = []
    for rows in read_steps(config):
        episodes = split_by(rows, "task", "run")
        advantages = compute_advantages(episodes, rl["prompts_per_step"])
        # The weights that sampled choose each action's tokens, for all updates of the step.
        sampler = copy.deepcopy(model) if RESTRICTIONS & rl["sampling"].keys() else None
        with torch.no_grad():
            old = [score(each, sampler) for each in episodes]
        mini_batch_size = config.get("train_batch_size", len(episodes))
        updates = []
        for first in range(0, len(episodes), mini_batch_size):
            losses = []
            for i in range(first, first + mini_batch_size):
                logprobs = score(episodes[i], sampler)
                ratio = (logprobs - old[i]).exp()
                clipped_ratio = ratio.clamp(0.8, 1.2)
                losses.append(-torch.minimum(ratio * advantages[i], clipped_ratio * advantages[i]))
            loss = torch.cat(losses).mean()
            optimizer.zero_grad()
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
            optimizer.step()
            updates.append((loss.item(), norm.item()))
        history.append(torch.tensor(updates).mean(0).tolist())
    return model, history


def assert_run_matches(config, learns=True):
    """Checks a finished run's losses, gradient norms and final weights against the oracle."""
    folder = Path(config["rl"]["output_dir"])
    metrics = [row for row in tiny.read_lines(folder / "metrics.jsonl") if row["step"]]
    assert [row["step"] for row in metrics] == list(range(1, config["rl"]["steps"] + 1))
    assert all(0 <= row["logprob_gap"] < 1e-4 for row in metrics)

    expected_model, expected_history = replay(config)
    history = [[row["loss"], row["grad_norm"]] for row in metrics]
    torch.testing.assert_close(history, expected_history, atol=1e-4, rtol=1e-3)

    before = load(config["rl"]["model"]).state_dict()
    after = load(folder / "final").state_dict()
    for name, weight in expected_model.named_parameters():
        expected_change = weight - before[name]
        error = after[name] - before[name] - expected_change
        assert expected_change.any() == learns
        assert error.norm() <= 1e-3 * expected_change.norm() + 1e-6, name
