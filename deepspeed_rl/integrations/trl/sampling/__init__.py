"""The prompts, sampling, tools and rewards of the online trainers."""
