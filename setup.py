from pathlib import Path

from setuptools import find_namespace_packages, setup

# We use private names of deepspeed, torch, transformers, peft and ray (see deepspeed_rl/compat/).
# So each has an upper bound: the minor release after the tested one in constraints.txt.
REQUIREMENTS = [
    "accelerate",
    "cloudpickle",
    "deepspeed>=0.20.3,<0.21",
    "httpx2",
    "jinja2",
    "psutil",
    "pydantic>=2.7",
    "tenacity>=9",
    "torch>=2.11,<2.14",
    "transformers>=5.17,<5.28",
    "triton>=3.6",
]

TEST_REQUIREMENTS = [
    # The tests cover the optional features.
    "aiohttp",
    "anthropic",
    "bitsandbytes",
    "gem-llm; python_version < '3.12'",
    "math-verify",
    "openai",
    "openai-agents",
    "openenv",
    "peft>=0.20,<0.23",
    "pillow",
    "ray>=2.40,<2.62",
    "tensorboard",
    "trl",
    "verifiers; python_version >= '3.11'",
    # These tools run the checks.
    "build",
    "jsonschema",
    "mypy",
    "pytest",
    "pytest-xdist",
    "ruff",
]

# A folder counts as a package without an __init__.py too. kernels/ must not have one: seen from
# the repository's root, it would hide Hugging Face's package of that name.
PACKAGES = find_namespace_packages(include=["deepspeed_rl", "deepspeed_rl.*"])

setup(
    name="deepspeed_rl",
    version="0.1.0",
    description=(
        "Reinforcement learning for language models on DeepSpeed, with one copy of the weights"
    ),
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10",
    packages=PACKAGES,
    package_data={
        "deepspeed_rl": ["py.typed"],
        "deepspeed_rl.csrc": ["*"],
        "deepspeed_rl.monitoring": ["*.jinja"],
    },
    install_requires=REQUIREMENTS,
    extras_require={
        # vLLM pins torch, and from 0.33 on to a version above our bound.
        "vllm": ["vllm>=0.32,<0.33"],
        "agents": ["aiohttp>=3.9", "openai>=1.40"],
        "data": ["datasets", "pyarrow"],
        "images": ["pillow>=10.1"],
        "math": ["math-verify"],
        "gem": ["gem-llm>=0.1"],
        "verifiers": ["aiohttp>=3.9", "verifiers>=0.3.1"],
        "openenv": ["openenv>=0.10"],
        "lora": ["peft>=0.20,<0.23"],
        "qlora": ["bitsandbytes>=0.51", "peft>=0.20,<0.23"],
        "ray": ["ray>=2.40,<2.62"],
        "tensorboard": ["tensorboard"],
        "wandb": ["wandb>=0.19"],
        "bench": ["datasets", "matplotlib", "trl"],
        "test": TEST_REQUIREMENTS,
    },
    entry_points={"console_scripts": ["deepspeed-rl = deepspeed_rl.cli:main"]},
)
