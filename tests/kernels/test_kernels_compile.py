import json
import re

import pytest
import tiny


@pytest.mark.parametrize("architecture", [80, pytest.param(90, marks=pytest.mark.release)])
def test_every_kernel_compiles(architecture, tmp_path):
    result = tiny.run("python", "tests/programs/compile_kernels.py", architecture, TRITON_CACHE_DIR=str(tmp_path))
    tiny.assert_succeeded(result)
    shared_memory = json.loads(result.stdout.splitlines()[-1])
    source = "".join(path.read_text() for path in (tiny.ROOT / "kernels").glob("*.py"))
    assert set(shared_memory) == set(re.findall(r"(?:^ +(?=_\w+\[.*\]\()|_launch\(\s*)(_\w+)", source, re.MULTILINE))
    assert max(shared_memory.values()) <= 99 * 1024  # what the smallest Ampere card has
