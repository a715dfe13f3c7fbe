"""The chunked gated delta rule over packed tokens, in PyTorch.

It runs on a CPU, and is the reference for the kernels in `delta_scan.py`.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from deepspeed_rl.kernels.delta_tree import Segments, build_prefix_tree
from deepspeed_rl.kernels.padding import batch_by_length, pad_rows, upload

CHUNK_SIZE = 64
# This limit on a padded batch bounds the memory that the PyTorch code takes.
MAX_BATCH_TOKENS = 4096


def split_heads(
    qkv: Tensor, heads: int, key_heads: int, key_dim: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Splits [tokens, channels] into q, k and v, each [tokens, its heads, dim]."""
    width = key_heads * key_dim
    q, k, v = qkv.split([width, width, qkv.shape[1] - 2 * width], 1)
    q = q.unflatten(1, (key_heads, key_dim))
    k = k.unflatten(1, (key_heads, key_dim))
    return q, k, v.unflatten(1, (heads, -1))


def _l2_normalize(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def normalize_qk(q: Tensor, k: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """Normalises q and k, scales q, and repeats both for each value head.

    The inputs are [..., key heads, key_dim], and the results are [..., heads, key_dim] in fp32.
    """
    q = q.float()
    k = k.float()
    q = _l2_normalize(q)
    k = _l2_normalize(k)
    repeats = heads // k.shape[-2]
    q = (q * q.shape[-1] ** -0.5).repeat_interleave(repeats, -2)
    k = k.repeat_interleave(repeats, -2)
    return q, k


def _scan_chunks(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, is_delta: bool
) -> tuple[Tensor, Tensor]:
    """Returns the outputs and the final states, for inputs of [rows, chunks, tokens, heads, ...].

    Within a chunk, one triangular system gives what all its tokens write to the state. Only the
    loop over the chunks is sequential.
    """
    out_dtype = v.dtype
    heads = v.shape[3]
    if is_delta:
        q, k = normalize_qk(q, k, heads)
    else:
        q, k = (x.float().repeat_interleave(heads // x.shape[3], 3) for x in (q, k))
    q, k, v, g, beta = (x.float().transpose(2, 3) for x in (q, k, v, g, beta))
    chunk_size = q.shape[3]

    # `log_decay` counts from the chunk's start. `pair_decay[i, j]` is that from token j to i.
    log_decay = g.cumsum(-1)[..., None]
    is_future = torch.ones(chunk_size, chunk_size, dtype=torch.bool, device=q.device).triu(1)
    pair_decay = (log_decay - log_decay.mT).masked_fill(is_future, -torch.inf).exp()

    if is_delta:
        identity = torch.eye(chunk_size, device=q.device).expand_as(pair_decay)
        system = (k @ k.mT) * pair_decay * beta[..., None]
        inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
        write_weights = inverse * beta[..., None, :]
    else:
        write_weights = beta[..., None]
    decayed_k = k * log_decay.exp()
    decayed_q = q * log_decay.exp()
    scores = (q @ k.mT) * pair_decay
    k_at_end = k * (log_decay[..., -1:, :] - log_decay).exp()
    state_decay = log_decay[..., -1:, :].exp()

    tensors = (write_weights, v, decayed_k, decayed_q, scores, k_at_end, state_decay)
    chunks = zip(*(x.unbind(1) for x in tensors), strict=True)
    outputs = []
    for write, value, key, query, score, key_at_end, decay in chunks:
        delta = write @ (value - key @ state) if is_delta else write * value
        outputs.append(query @ state + score @ delta)
        state = state * decay + key_at_end.mT @ delta
    return torch.stack(outputs, 1).transpose(2, 3).to(out_dtype), state


def _scan_batch(
    token_indices: Tensor, state: Tensor, is_delta: bool, *inputs: Tensor
) -> tuple[Tensor, Tensor]:
    """Gathers a padded batch from the packed inputs, and scans it.

    `token_indices` is [rows, chunks, tokens], and an index past the last token is padding.
    """
    token_count = len(inputs[0])

    def gather(x: Tensor) -> Tensor:
        indices = token_indices.clamp(max=token_count - 1).flatten()
        return x.index_select(0, indices).unflatten(0, token_indices.shape)

    q, k, v, g, beta = map(gather, inputs)
    # With a g and a beta of 0, padding leaves the state as it is.
    is_token = (token_indices < token_count)[..., None]
    out, state = _scan_chunks(q, k, v, g * is_token, beta * is_token, state, is_delta)
    return out.flatten(0, 2), state


def _pad_to_chunks(rows: list[np.ndarray], pad_value: int) -> np.ndarray:
    """Returns [rows, chunks, tokens], with equal chunks of at most CHUNK_SIZE tokens."""
    padded = pad_rows(rows, pad_value)
    width = padded.shape[1]
    chunks = (width + CHUNK_SIZE - 1) // CHUNK_SIZE
    padded = np.pad(padded, ((0, 0), (0, -width % chunks)), constant_values=pad_value)
    return padded.reshape(len(rows), chunks, -1)


def _scan_sequences(
    inputs: Sequence[Tensor], states: Tensor, lengths: Sequence[int], is_delta: bool
) -> tuple[Tensor, Tensor]:
    """Runs q, k, v, g and beta from each sequence's state. Returns the final states too."""
    device = states.device
    offsets = np.cumsum([0, *lengths])
    token_count = offsets[-1]
    batches = batch_by_length(lengths, MAX_BATCH_TOKENS, slack=8)

    outputs = []
    final_states = []
    scanned_indices = []
    for batch in batches:
        rows = [np.arange(offsets[i], offsets[i + 1]) for i in batch]
        token_indices = _pad_to_chunks(rows, pad_value=token_count)
        # Without the checkpoint, the scan would keep twenty times its inputs for the backward pass.
        out, final_state = checkpoint(
            _scan_batch,
            upload(token_indices, device),
            states.index_select(0, upload(batch, device)),
            is_delta,
            *inputs,
            use_reentrant=False,
            preserve_rng_state=False,
        )
        outputs.append(out)
        final_states.append(final_state)
        scanned_indices.append(token_indices.ravel())

    # These restore the order of the inputs. The padding sorts last, and is dropped.
    token_order = np.argsort(np.concatenate(scanned_indices), kind="stable")[:token_count]
    sequence_order = np.argsort(np.concatenate(batches))
    out = torch.cat(outputs).index_select(0, upload(token_order, device))
    final_state = torch.cat(final_states).index_select(0, upload(sequence_order, device))
    return out, final_state


def scan_torch(
    qkv: Tensor,
    g: Tensor,
    beta: Tensor,
    segments: Segments,
    key_heads: int,
    key_dim: int,
    is_delta: bool,
    states: Tensor | None = None,
) -> Tensor:
    """Runs the gated delta rule on the convolution's output. Returns [tokens, heads, value_dim].

    With `states`, each segment continues the state in its slot, and updates it. Without them, the
    prefix tree runs level by level, and each node starts from its parent's final state.

    Without `is_delta`, this is Mamba-2's recurrence: a token writes beta * v whatever the state
    holds, and q and k are not normalised.
    """
    device = qkv.device
    heads = g.shape[1]
    inputs = [*split_heads(qkv, heads, key_heads, key_dim), g, beta]
    if states is not None:
        state_slots = upload(segments.sources, device)
        lengths = np.diff(segments.offsets).tolist()
        out, states[state_slots] = _scan_sequences(inputs, states[state_slots], lengths, is_delta)
        return out

    value_dim = inputs[2].shape[2]
    states = qkv.new_zeros(1, heads, key_dim, value_dim, dtype=torch.float32)
    outputs = []
    level_tokens = []
    for nodes in build_prefix_tree(segments):
        level_tokens.append(np.concatenate([np.arange(node.start, node.end) for node in nodes]))
        token_indices = upload(level_tokens[-1], device)
        level_inputs = [x.index_select(0, token_indices) for x in inputs]
        initial_states = states.index_select(0, upload([node.parent for node in nodes], device))
        lengths = [node.end - node.start for node in nodes]
        out, states = _scan_sequences(level_inputs, initial_states, lengths, is_delta)
        outputs.append(out)
    inverse_order = np.argsort(np.concatenate(level_tokens))
    return torch.cat(outputs).index_select(0, upload(inverse_order, device))
