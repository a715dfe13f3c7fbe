"""The hybrid engine on one rank, against plain transformers and DeepSpeed's own rollout."""

import asyncio
import copy
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import tiny
import torch
from marks import on_gpu

from deepspeed_rl import RolloutConfig, SamplingConfig, build_rollout
from deepspeed_rl.kernels import decode_attention
from deepspeed_rl.model.layers.fused_linear import ProjectionState
from deepspeed_rl.rollout.hybrid import block_table

PROMPTS = tiny.prompts(1, 5, 17)
REQUEST = tiny.request(PROMPTS)


def build_engine(model, tokenizer, **settings):
    return build_rollout(RolloutConfig(**settings), model, tokenizer)


def build_engine_with_graphs(model, tokenizer):
    return build_engine(model, tokenizer, use_graph_capture=True, compile=False)


def make_scripted_model(next_tokens):
    """Returns a model whose greedy next token depends on the last token alone."""
    model = tiny.model(tie_word_embeddings=False)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.zero_()
            layer.mlp.down_proj.weight.zero_()
        model.model.embed_tokens.weight.copy_(torch.eye(32))
        model.lm_head.weight.zero_()
        for token, next_token in next_tokens.items():
            model.lm_head.weight[next_token, token] = 1
    return model


def flatten_like_zero(model):
    """Makes all parameters views of one flat tensor."""
    flat = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    torch.nn.utils.vector_to_parameters(flat, model.parameters())
    return model


def is_fused(module):
    return isinstance(getattr(module, "layer_state", None), ProjectionState)


def list_addresses(model):
    return [parameter.data_ptr() for parameter in model.parameters()]


@pytest.mark.parametrize("use_graphs", [False, on_gpu(True)])
def test_logprobs_are_the_plain_forwards_before_and_after_an_update(tokenizer, use_graphs, request):
    if use_graphs:
        request.getfixturevalue("captured_graphs")
    model = tiny.model().to(tiny.DEVICE)
    rollout = build_engine(model, tokenizer, use_graph_capture=use_graphs, compile=False)
    sampling = SamplingConfig(20, temperature=0.5, top_k=4, n_samples_per_prompt=3, seed=0)
    for _ in range(2):
        batch = rollout.generate(REQUEST, sampling)
        tiny.assert_plain_logprobs(model, batch, 0.5)
        assert batch.input_ids[:, :17].equal(REQUEST.prompt_ids.repeat_interleave(3, 0))
        assert batch.response_start_idx.tolist() == [17] * 9
        assert batch.logprobs.dtype == torch.float32
        fresh_batch = build_engine(model, tokenizer).generate(REQUEST, sampling)
        assert batch.input_ids.equal(fresh_batch.input_ids)
        tiny.perturb(model)


@pytest.mark.gpu
def test_graphs_follow_moved_weights_and_ignore_the_callers_modes(tokenizer, captured_graphs):
    model = tiny.model().to(tiny.DEVICE)
    rollout = build_engine_with_graphs(model, tokenizer)
    rollout.generate(REQUEST, SamplingConfig(4))
    other_weights = tiny.model(seed=1).to(tiny.DEVICE).state_dict()
    model.load_state_dict(other_weights, assign=True)
    tiny.assert_plain_logprobs(model, rollout.generate(REQUEST, SamplingConfig(4)))

    rollout.shutdown()
    with torch.inference_mode():
        rollout.generate(REQUEST, SamplingConfig(4))
    with torch.autocast("cuda", torch.bfloat16):
        batch = rollout.generate(REQUEST, SamplingConfig(4))
    tiny.assert_plain_logprobs(model, batch)


@pytest.mark.gpu
@pytest.mark.slow
def test_the_triton_kernels_decode_the_same_batch(tokenizer, monkeypatch, real_kernels):
    request = tiny.request(PROMPTS[1:])
    sampling = SamplingConfig(3, n_samples_per_prompt=2, seed=0)
    expected = build_engine(tiny.model(), tokenizer).generate(request, sampling)

    monkeypatch.setattr(decode_attention, "MIN_CASCADE_ROWS", 1)
    model = tiny.model().to(tiny.DEVICE)
    rollout = build_engine(model, tokenizer, prefill_tokens=12, kv_cache_tokens=4096)
    with rollout.awake():
        batch = rollout.generate(request, sampling)
        decode_batch, _ = rollout._runner.decoder._current
        assert decode_batch.prefix_lengths.tolist() == [4, 4, 16, 16]
    assert batch.input_ids.equal(expected.input_ids)
    torch.testing.assert_close(batch.logprobs, expected.logprobs)


def test_the_callers_model_is_left_as_it_was(tokenizer):
    def describe(model):
        return [set(vars(module)) for module in model.modules()], model.config.to_dict()

    greedy = SamplingConfig(8, temperature=0)
    model = tiny.model(attention_dropout=0.5)
    expected = build_engine(copy.deepcopy(model), tokenizer).generate(REQUEST, greedy)
    model.train().gradient_checkpointing_enable()
    before = describe(model)

    rollout = build_engine(model, tokenizer)
    assert rollout.generate(REQUEST, greedy).input_ids.equal(expected.input_ids)
    assert describe(model) == before
    assert model.training
    for parameter in model.parameters():
        assert parameter.requires_grad
        assert parameter.grad is None
    assert list_addresses(rollout._inference_model.model) == list_addresses(model)


def test_a_pad_id_that_equals_the_eos_id_is_masked_by_position():
    tokenizer = tiny.tokenizer()
    tokenizer.pad_token = "<bos>"
    tokenizer.eos_token = "<bos>"
    rollout = build_engine(make_scripted_model({4: 5, 5: 6, 6: 2, 7: 7}), tokenizer)
    request = tiny.request([[2, 4], [3, 2, 7]], pad=2)
    batch = rollout.generate(request, SamplingConfig(4, temperature=0))
    assert batch.input_ids.tolist() == [[2, 2, 4, 5, 6, 2, 2], [3, 2, 7, 7, 7, 7, 7]]
    assert batch.attention_mask.tolist() == [[0, 1, 1, 1, 1, 1, 0], [1] * 7]

    model = tiny.model()
    request = tiny.request([[3, 2, 7]], pad=2)
    batch = build_engine(model, tokenizer).generate(request, SamplingConfig(4))
    tiny.assert_plain_logprobs(model, batch)


def generate_with_both_libraries(model, tokenizer, prompts):
    """Returns our batch and DeepSpeed's, both from DeepSpeed's own config and request."""
    from deepspeed.runtime import rollout as deepspeed_rollout

    padded = tiny.request(prompts)
    request = deepspeed_rollout.RolloutRequest(padded.prompt_ids, padded.prompt_attention_mask)
    sampling = deepspeed_rollout.SamplingConfig(12, 0.0, n_samples_per_prompt=2)
    engine = SimpleNamespace(module=model)
    batches = []
    for build in (build_rollout, deepspeed_rollout.build_rollout):
        rollout = build(deepspeed_rollout.RolloutConfig(), engine, tokenizer)
        batches.append(rollout.generate(request, sampling))
    return batches


def test_the_batch_is_that_of_deepspeeds_own_rollout(tokenizer):
    model = tiny.model()
    with torch.no_grad():
        # This keeps the pad id from ever being the likeliest token.
        model.lm_head.weight[tiny.PAD] = 0
    prompts = tiny.prompts(1, 5, 17, 9, 2, 3)
    ours, theirs = generate_with_both_libraries(model, tokenizer, prompts)
    assert set(ours.finish_reasons) == {"eos", "length"}
    for name in ("input_ids", "attention_mask", "response_start_idx"):
        torch.testing.assert_close(getattr(ours, name), getattr(theirs, name))


def test_a_sampled_pad_id_is_attended_to_unlike_in_deepspeeds_own_rollout(tokenizer):
    model = make_scripted_model({4: tiny.PAD, tiny.PAD: 5, 5: tiny.EOS})
    ours, theirs = generate_with_both_libraries(model, tokenizer, [[4]])
    assert ours.input_ids.tolist() == [[4, tiny.PAD, 5, tiny.EOS]] * 2
    assert theirs.input_ids.equal(ours.input_ids)
    assert ours.attention_mask[0].tolist() == [1, 1, 1, 1]
    assert theirs.attention_mask[0].tolist() == [1, 0, 1, 1]


def test_the_prefix_cache_lasts_across_turns_until_the_weights_change(tokenizer):
    model = tiny.model()
    rollout = build_engine(model, tokenizer)

    def run_turn(prompt, expected_prefill_tokens):
        before = rollout.stats["prefill_tokens"]
        completion = rollout.submit(prompt, SamplingConfig(5, eos_token_ids=[], seed=0))
        while rollout.is_busy:
            rollout.step()
        assert rollout.stats["prefill_tokens"] - before == expected_prefill_tokens
        expected = tiny.plain_logprobs(model, prompt, completion.generated_ids)
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
        return prompt + completion.generated_ids

    with rollout.awake():
        history = run_turn(PROMPTS[2], expected_prefill_tokens=16)
        run_turn([*history, 7, 8, 9], expected_prefill_tokens=3)
        run_turn([*PROMPTS[2][:10], 2, 2], expected_prefill_tokens=1)
        tiny.perturb(model)
        rollout.sync_weights(1)
        run_turn(PROMPTS[2], expected_prefill_tokens=16)


def test_a_long_prompt_is_prefilled_in_chunks(tokenizer):
    model = tiny.model()
    rollout = build_engine(model, tokenizer, prefill_tokens=16)
    pass_sizes = []

    def record_size(_module, _inputs, hidden_states):
        pass_sizes.append(hidden_states.shape[1])

    rollout._runner._model.model.norm.register_forward_hook(record_size)
    batch = rollout.generate(tiny.request([[3] * 41, [4] * 21]), SamplingConfig(1))
    tiny.assert_plain_logprobs(model, batch)
    # The last pass is the decode step.
    assert pass_sizes == [16, 16, 16, 12, 2]


def test_a_failed_forward_reaches_every_caller_and_caches_nothing(tokenizer):
    model = tiny.model()
    rollout = build_engine(model, tokenizer)

    async def generate_all():
        calls = [rollout.generate_async(prompt, SamplingConfig(3)) for prompt in PROMPTS]
        return await asyncio.gather(*calls, return_exceptions=True)

    with rollout.awake():
        first_layer = rollout._runner._model.model.layers[0]
        with first_layer.register_forward_hook(lambda *_: 1 / 0):
            results = asyncio.run(generate_all())
        assert [type(result) for result in results] == [ZeroDivisionError] * 3
        tiny.assert_plain_logprobs(model, rollout.generate(REQUEST, SamplingConfig(3)))


def test_every_eos_of_the_generation_config_ends_a_response(tokenizer):
    model = make_scripted_model({4: 7, 7: 26, 26: 9, 9: 0, 0: 9})
    model.generation_config.eos_token_id = [1, 26]
    rollout = build_engine(model, tokenizer)
    batch = rollout.generate(tiny.request([[4], [26]]), SamplingConfig(3, temperature=0))
    assert tiny.responses(batch) == [[7, 26], [9, tiny.PAD, 9]]
    assert batch.finish_reasons == ["eos", "length"]


def test_a_prompt_is_prefilled_once_and_finished_rows_leave(tokenizer):
    rollout = build_engine(tiny.model(), tokenizer)
    rows_by_step = []

    def record_rows(_module, _inputs, logits):
        rows_by_step.append(len(logits))

    rollout._runner._model.lm_head.register_forward_hook(record_rows)
    sampling = SamplingConfig(40, n_samples_per_prompt=8, seed=0)
    batch = rollout.generate(tiny.request([[3] * 10, [4] * 20]), sampling)
    assert rollout.stats["prefill_tokens"] == 9 + 19
    assert sum(rows_by_step) == sum(map(len, tiny.responses(batch)))
    assert rows_by_step[0] == 16
    assert rows_by_step[-1] < 16


def test_the_cache_has_memory_only_while_the_engine_is_awake(tokenizer):
    rollout = build_engine(tiny.model(), tokenizer)
    arenas = rollout._runner.cache._stores["kv_slot"]._arenas
    with rollout.awake():
        rollout.generate(REQUEST, SamplingConfig(2))
        assert [arena.mapped_bytes > 0 for arena in arenas] == [True, True]
    assert [arena.mapped_bytes for arena in arenas] == [0, 0]


@pytest.mark.gpu
def test_graphs_are_captured_once_and_the_device_stays_a_burst_ahead(tokenizer, captured_graphs):
    def count_replays():
        return sum(graph.replays for graph in captured_graphs)

    rollout = build_engine_with_graphs(tiny.model().to(tiny.DEVICE), tokenizer)
    for prompt_lengths, new_tokens in [((3, 9, 4), 40), ((30,), 7), ((2, 50, 8, 8), 33)]:
        request = tiny.request(tiny.prompts(*prompt_lengths))
        rollout.generate(request, SamplingConfig(new_tokens, n_samples_per_prompt=4, seed=0))
    # One graph has 16 rows, and the other 8.
    assert len(captured_graphs) == 2

    earlier_replays = count_replays()
    with rollout.awake():
        completion = rollout.submit([3], SamplingConfig(20, eos_token_ids=[]))
        for finished, tokens_read, steps_queued in [
            ([], 8, 16),
            ([], 16, 20),
            ([completion], 20, 20),
        ]:
            assert rollout.step() == finished
            assert len(completion.generated_ids) == tokens_read
            assert count_replays() - earlier_replays == steps_queued
    assert len(captured_graphs) == 2


@pytest.mark.gpu
@pytest.mark.falls_back
def test_a_forward_that_waits_for_the_device_decodes_without_graphs(
    tokenizer, captured_graphs, monkeypatch, caplog
):
    model = tiny.model().to(tiny.DEVICE)
    norm_class = type(model.model.norm)
    plain_forward = norm_class.forward

    def synchronizing_forward(norm, x):
        return plain_forward(norm, x) + 0 * x.isinf().any().item()

    monkeypatch.setattr(norm_class, "forward", synchronizing_forward)
    rollout = build_engine_with_graphs(model, tokenizer)
    for samples in (1, 5):
        batch = rollout.generate(REQUEST, SamplingConfig(12, n_samples_per_prompt=samples))
        tiny.assert_plain_logprobs(model, batch)
    assert not captured_graphs
    assert caplog.text.count("the model's forward waits for the GPU") == 1
    assert torch.cuda.get_sync_debug_mode() == 0


@pytest.mark.gpu
def test_each_slot_is_uploaded_once(tokenizer, captured_graphs, monkeypatch):
    rollout = build_engine_with_graphs(tiny.model().to(tiny.DEVICE), tokenizer)
    upload = Mock(wraps=block_table.upload)
    with rollout.awake():
        monkeypatch.setattr(block_table, "upload", upload)
        sampling = SamplingConfig(100, eos_token_ids=[])
        completions = [rollout.submit(prompt, sampling) for prompt in PROMPTS]
        while not all(completion.finish_reason for completion in completions):
            rollout.step()
    # One upload has the indices in the block table, and the next has the slots.
    upload_sizes = [len(call.args[0]) for call in upload.call_args_list[1::2]]
    assert len(upload_sizes) > 1
    # A sequence's last token needs no slot.
    assert sum(upload_sizes) == sum(len(prompt) + 100 - 1 for prompt in PROMPTS)


@pytest.mark.parametrize(
    ("model_type", "is_flat", "fused_names", "num_copies"),
    [
        ("llama", True, ["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"], 0),
        ("qwen2", True, ["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"], 4),
        ("qwen2", False, ["q_proj", "k_proj", "v_proj"], 4),
    ],
)
def test_qkv_and_gate_up_are_fused_with_few_copies(
    tokenizer, model_type, is_flat, fused_names, num_copies
):
    model = tiny.model(model_type, intermediate_size=256)
    if is_flat:
        flatten_like_zero(model)
    rollout = build_engine(model, tokenizer)
    layer = rollout._runner._model.model.layers[1]
    names = [name.split(".")[1] for name, module in layer.named_modules() if is_fused(module)]
    assert names == fused_names
    fused_projections = rollout._runner.fused_projections
    assert len(fused_projections._copies) == num_copies
    for _ in range(2):
        tiny.assert_plain_logprobs(model, rollout.generate(REQUEST, SamplingConfig(4)))
        assert fused_projections._arena.mapped_bytes == 0
        tiny.perturb(model, 0.05)


@pytest.mark.falls_back
def test_projections_whose_outputs_must_be_contiguous_are_not_fused(tokenizer, caplog):
    model = flatten_like_zero(tiny.model("llama"))
    mlp = model.model.layers[0].mlp

    class FlatteningMLP(type(mlp)):
        def forward(self, x):
            gate = self.gate_proj(x)
            up = self.up_proj(x)
            flat = self.act_fn(gate.view(-1)) * up.view(-1)
            return self.down_proj(flat.view(up.shape))

    mlp.__class__ = FlatteningMLP
    batch = build_engine(model, tokenizer).generate(REQUEST, SamplingConfig(4))
    tiny.assert_plain_logprobs(model, batch)
    assert "decode one by one" in caplog.text
