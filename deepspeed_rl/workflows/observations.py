"""Limits on what environments and tools put into an episode."""

_GAP = "\n[...]\n"


def shorten(text: str, limit: int) -> str:
    """Keeps both ends: a task tends to stand at the start, and a result at the end."""
    text = text.encode(errors="replace").decode()  # tokenizers refuse half of a surrogate pair
    if len(text) <= limit:
        return text
    half = (limit - len(_GAP)) // 2
    return text[:half] + _GAP + text[-half:] if half > 0 else text[:limit]
