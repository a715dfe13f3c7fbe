"""Times a rollout beside other engines', or the host's share of a decode step.

python benchmarks/rollout.py [--workload long-tail] [--peers generate deepspeed vllm]
python benchmarks/rollout.py --host
"""

import argparse
import functools
import statistics
import tempfile
from collections.abc import Callable
from types import SimpleNamespace

import torch
from floor import floor, measure_device
from workloads import (
    DEVICE,
    DTYPE,
    ON_GPU,
    WORKLOADS,
    Workload,
    machine,
    now,
    print_table,
    report,
    run_alone,
)

from deepspeed_rl import RolloutConfig, SamplingConfig, build_rollout
from deepspeed_rl.config.settings import LoraSettings
from deepspeed_rl.model.io.lora import add_adapter

Generate = Callable[[list[int]], None]  # takes each row's number of new tokens


def ours(workload: Workload, with_lora: bool = False) -> Generate:
    model = workload.model()
    if with_lora:
        add_adapter(model, model, LoraSettings(), None)
    rollout = build_rollout(RolloutConfig(use_graph_capture=True), model, workload.tokenizer())
    prompts = workload.prompt_ids().repeat_interleave(workload.samples, 0).tolist()

    def generate(lengths: list[int]) -> None:
        with rollout.awake():
            rows = [
                rollout.submit(p, SamplingConfig(n, eos_token_ids=[]))
                for p, n in zip(prompts, lengths, strict=True)
            ]
            while not all(row.finish_reason for row in rows):
                rollout.step()
        assert [len(row.generated_ids) for row in rows] == lengths

    return generate


def transformers_generate(workload: Workload) -> Generate:
    """Finished rows stay in its batch, so it runs as long as the longest."""
    model = workload.model().eval()
    ids = workload.prompt_ids().repeat_interleave(workload.samples, 0).to(DEVICE)
    options = {
        "attention_mask": torch.ones_like(ids),
        "do_sample": True,
        "top_k": 0,
        "eos_token_id": None,
    }
    return lambda lengths: model.generate(ids, max_new_tokens=max(lengths), **options)


def deepspeed_rollout(workload: Workload) -> Generate:
    from deepspeed.runtime import rollout as theirs

    engine = SimpleNamespace(module=workload.model().eval())
    ids = workload.prompt_ids().to(DEVICE)
    rollout = theirs.build_rollout(
        theirs.RolloutConfig(use_graph_capture=ON_GPU), engine, workload.tokenizer()
    )
    request = theirs.RolloutRequest(ids, torch.ones_like(ids))
    return lambda lengths: rollout.generate(
        request, theirs.SamplingConfig(max(lengths), 1.0, 1.0, -1, workload.samples)
    )


def vllm_generate(workload: Workload) -> Generate:
    """Runs vLLM by itself. Like ours, it returns log-probabilities and no text."""
    import vllm

    with tempfile.TemporaryDirectory() as folder:
        workload.model().save_pretrained(folder)
        torch.cuda.empty_cache()
        llm = vllm.LLM(
            folder,
            dtype=DTYPE,
            skip_tokenizer_init=True,
            max_model_len=workload.prompt_tokens + workload.new_tokens,
            max_num_seqs=RolloutConfig().max_batch_size,
            gpu_memory_utilization=0.8,
        )
    rows = workload.prompt_ids().repeat_interleave(workload.samples, 0).tolist()
    prompts = [{"prompt_token_ids": row} for row in rows]

    def generate(lengths: list[int]) -> None:
        # Ours starts each rollout with an empty cache too.
        assert llm.reset_prefix_cache()
        samplings = [
            vllm.SamplingParams(max_tokens=n, ignore_eos=True, logprobs=0, detokenize=False)
            for n in lengths
        ]
        results = llm.generate(prompts, samplings, use_tqdm=False)
        assert [len(result.outputs[0].token_ids) for result in results] == lengths

    return generate


CONTENDERS = {
    "deepspeed_rl": ours,
    "generate": transformers_generate,
    "deepspeed": deepspeed_rollout,
    "vllm": vllm_generate,
    "lora": functools.partial(ours, with_lora=True),
}


def time_one(name: str, workload: Workload) -> dict[str, float]:
    # This favours the peers, because cuDNN plans anew for every length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    generate = CONTENDERS[name](workload)
    lengths = workload.lengths()
    # Graphs must be warmed up at the real sizes.
    generate(lengths if ON_GPU and name != "generate" else [2] * len(lengths))
    start = now()
    generate(lengths)
    seconds = now() - start
    return {"seconds": seconds, "tokens/s": sum(lengths) / seconds}


def time_host(waiting: int) -> dict[str, float]:
    """Times a step of a tiny model, which is all host work. Of 64 rows, a few end at each step."""
    workload = WORKLOADS["tiny"]
    times = []
    config = RolloutConfig(use_graph_capture=True, max_batch_size=64, new_tokens_per_chunk=1)
    rollout = build_rollout(config, workload.model(), workload.tokenizer())
    prompts = iter(workload.prompt_ids(batches=20_000).tolist())
    missing = 64 + waiting
    with rollout.awake():
        for _ in range(300):
            start = now()
            for prompt in (next(prompts) for _ in range(missing)):
                rollout.submit(prompt, SamplingConfig(8 + prompt[0] % 16, eos_token_ids=[]))
            missing = len(rollout.step())
            times.append(now() - start)
    return {"ms a step": 1000 * statistics.median(times[50:])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="long-tail" if ON_GPU else "cpu")
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=["generate", "deepspeed", "vllm", "lora"],
        default=["generate"],
    )
    parser.add_argument(
        "--rounds", type=int, default=1 if ON_GPU else 3, help="each one's fastest round counts"
    )
    parser.add_argument(
        "--host", action="store_true", help="time a decode step with more and more requests waiting"
    )
    parser.add_argument("--alone", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.alone:
        return report(time_one(args.alone, WORKLOADS[args.workload]))
    if args.host:
        rows = {f"{waiting} waiting": time_host(waiting) for waiting in (256, 2560, 25600)}
    else:
        names = "deepspeed_rl", *args.peers
        rounds = [{name: run_alone(name) for name in names} for _ in range(args.rounds)]
        rows = {
            name: min((r[name] for r in rounds), key=lambda row: row.get("seconds", 0))
            for name in names
        }
        rows["floor"] = {"seconds": floor(WORKLOADS[args.workload], *measure_device())["rollout"]}
    base = next(iter(rows.values()))
    key = "ms a step" if args.host else "seconds"
    for row in filter(None, rows.values()) if base else ():
        row["time / first row's"] = row[key] / base[key]
    print("host" if args.host else args.workload, "on", machine())
    print_table(rows)
    if not all(rows.values()):
        raise SystemExit(1)


if __name__ == "__main__":
    main()
