"""Trains every config in a JSON list, so that one launch serves many cases. The decode step runs as stand-in graphs."""

import json
import os
import sys
from pathlib import Path

import stand_in

from deepspeed_rl import Trainer

graphs = stand_in.install(setattr)
for config in json.loads(Path(sys.argv[-1]).read_text()):
    rollout = config["rl"]["rollout"] = {"compile": False, "kv_cache_tokens": 4096} | config["rl"].get("rollout", {})
    graphs.clear()
    Trainer(config).train()
    assert bool(graphs) == rollout.get("use_graph_capture", True) or os.environ["RANK"] != "0"  # others may be idle
