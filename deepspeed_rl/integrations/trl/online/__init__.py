"""GRPO, RLOO and distillation: their configs, batches, advantages and losses."""
