"""The rules of docs/architecture.md that the source can be held to."""

import ast
import functools
import graphlib
import json
import re
import sys
from collections import Counter

import pytest
import tiny

PACKAGE = tiny.ROOT / "deepspeed_rl"
# Each imports only from those before it.
# Two modules of memory/ come early, because the model needs them and the plan needs the model.
ORDER = [
    "forks",
    "redaction",
    "errors",
    "console",
    "seeds",
    "stateful",
    "plugins",
    "types",
    "compat",
    "machine",
    "concurrency",
    "algorithms",
    "config",
    "tokenization",
    "kernels",
    "memory.arena",
    "memory.usage",
    "sandbox",
    "multimodal",
    "distributed",
    "model",
    "memory",
    "speed",
    "self_test",
    "data",
    "rollout",
    "rewards",
    "workflows",
    "buffer",
    "monitoring",
    "checkpoint",
    "curriculum",
    "trainer",
    "check",
    "cli",
    "schema",
    "integrations",
    "trl",
]
# A module whose name matches is about a feature that plain GRPO on text does not use.
OPTIONAL_FEATURES = re.compile(
    r"multimodal|image|supervised|pair|moe|expert|router|ssm|delta|state_slots|mla|latent"
    r"|teacher_|feedback"
    r"|tensor_parallel|sharded_loading|oversampling|sandbox|curriculum|integrations"
    r"|sampling_mask|masked_logprobs"
    r"|divergence|distillation|gdpo|ranking"
)
# kernels/ is a link, which rglob does not follow in every version of Python.
PATHS = {*PACKAGE.rglob("*.py"), *PACKAGE.glob("kernels/*.py")}


@functools.cache
def parse_sources():
    return {path: ast.parse(path.read_text()) for path in PATHS}


def module_name(path):
    return ".".join(path.relative_to(tiny.ROOT).with_suffix("").parts).removesuffix(".__init__")


def find_imports():
    """Returns what each module imports, also within functions or for type checkers only."""
    modules = set(map(module_name, PATHS))
    graph = {}
    for path, tree in parse_sources().items():
        imported = set()
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    submodule = f"{node.module}.{alias.name}"
                    imported.add(submodule if submodule in modules else node.module)
        graph[module_name(path)] = imported & modules
    return graph


def test_there_is_no_import_cycle():
    graph = find_imports()
    assert "deepspeed_rl.trainer.base_step" in graph["deepspeed_rl.trainer.loop"]
    # This raises on a cycle, and names it.
    graphlib.TopologicalSorter(graph).prepare()


def test_imports_run_one_way_between_folders():
    def level(module):
        name = module.removeprefix("deepspeed_rl.")
        return ORDER.index(name if name in ORDER else name.split(".")[0])

    upward = [
        (module, other)
        for module, others in find_imports().items()
        for other in others
        if module not in ("deepspeed_rl", "deepspeed_rl.__main__") and level(other) > level(module)
    ]
    assert not upward


@pytest.mark.slow
def test_a_plain_text_run_imports_no_optional_feature(config, tmp_path):
    path = tmp_path / "ds.json"
    path.write_text(json.dumps(config))
    result = tiny.run(sys.executable, "tests/programs/plain_step.py", path)
    tiny.assert_succeeded(result)
    modules = json.loads(result.stdout.splitlines()[-1])
    assert "deepspeed_rl.rollout.hybrid.scheduler" in modules["ran"]
    assert not list(filter(OPTIONAL_FEATURES.search, modules["imported"]))


@pytest.mark.slow
def test_a_ray_actor_imports_no_engine_and_no_modeling_code():
    program = "import sys, deepspeed_rl.integrations.ray.relay; print(*sys.modules)"
    result = tiny.run(sys.executable, "-c", program)
    tiny.assert_succeeded(result)
    slow_modules = {"deepspeed", "deepspeed_rl.rollout.factory", "transformers.modeling_utils"}
    assert not slow_modules.intersection(result.stdout.split())


def test_no_two_classes_have_one_name():
    names = Counter(
        node.name.lstrip("_")
        for tree in parse_sources().values()
        for node in tree.body
        if isinstance(node, ast.ClassDef)
    )
    assert not [name for name, count in names.items() if count > 1]


def test_the_files_that_the_docs_name_exist():
    for page in [*tiny.ROOT.glob("*.md"), *tiny.ROOT.glob("docs/*.md")]:
        text = page.read_text()
        for link in re.findall(r"\]\((?!http)([^)#]+)", text):
            assert (page.parent / link).exists(), (page.name, link)
        for name in re.findall(r"`(\w+/[\w/]+\.py)`", text):
            assert (PACKAGE / name).exists() or (tiny.ROOT / name).exists(), (page.name, name)
