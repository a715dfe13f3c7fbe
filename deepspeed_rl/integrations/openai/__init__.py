"""The OpenAI-compatible endpoint, and clients for it."""
