"""Everything that touches a transformers model: loading, attention, the twin and the policy."""
