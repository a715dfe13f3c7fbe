"""Decides where a response ends. Every engine uses this one rule."""

from deepspeed_rl.rollout.base import Completion, FinishReason


def check_stop(
    completion: Completion, token_ids: list[int], token_bytes: list[bytes]
) -> tuple[int, FinishReason | None]:
    """Finds the first of the newly sampled tokens that ends a response.

    Args:
        completion: The request, before the new tokens are appended.
        token_ids: The new tokens.
        token_bytes: The text of each token in the vocabulary. Only stop strings need it.

    Returns:
        How many of the new tokens belong to the response, and the finish reason if it has ended.
        If one token ends it for several reasons, "eos" wins over "stop", and that over "length".
    """
    sampling = completion.sampling
    count = len(token_ids)
    reason: FinishReason | None = None
    num_remaining = sampling.max_new_tokens - len(completion.generated_ids)
    if count >= num_remaining:
        count = num_remaining
        reason = "length"
    if sampling.stop:
        count_to_stop = _find_stop_string(completion, token_ids[:count], token_bytes)
        if count_to_stop is not None:
            count = count_to_stop
            reason = "stop"
    for eos_id in sampling.eos_token_ids or ():
        if eos_id in token_ids and token_ids.index(eos_id) < count:
            count = token_ids.index(eos_id) + 1
            reason = "eos"
    return count, reason


def _find_stop_string(
    completion: Completion, token_ids: list[int], token_bytes: list[bytes]
) -> int | None:
    """Returns the number of new tokens up to and including the one that completes a stop string."""
    stop_strings = [stop.encode() for stop in completion.sampling.stop]
    max_stop_length = max(map(len, stop_strings))

    def get_bytes(token_id: int) -> bytes:
        # A model may have more ids than its tokenizer.
        return token_bytes[token_id] if token_id < len(token_bytes) else b""

    # A stop string may begin in the earlier tokens.
    text = b""
    for token_id in reversed(completion.generated_ids):
        if len(text) >= max_stop_length:
            break
        text = get_bytes(token_id) + text

    min_count = completion.sampling.min_new_tokens - len(completion.generated_ids)
    for count, token_id in enumerate(token_ids, start=1):
        token_start = len(text)
        text += get_bytes(token_id)
        if count < min_count:
            continue
        for stop in stop_strings:
            # Only a match that ends within this token counts.
            if text.find(stop, max(0, token_start - len(stop) + 1)) >= 0:
                return count
    return None
