"""Torch is imported late here, because xdist's workers start only once its controller has this."""

import contextlib
import gc
import importlib.util
import os

import pytest
import simulated_gpu

# With "cuda", only the tests marked gpu or kernel run. With "cpu", only the others do.
TEST_DEVICE = os.environ.get("TEST_DEVICE")
ON_GPU = TEST_DEVICE == "cuda"
if ON_GPU:
    os.environ.setdefault("SIMULATED_DEVICES", "2")
else:  # so that the tests behave alike on every machine
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu", "TRITON_INTERPRET": "1"}
os.environ["OMP_NUM_THREADS"] = "1"  # tiny models, and several processes at once
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 (by default, the other tests starve its actors)


def is_for_a_gpu(item):
    return bool(item.get_closest_marker("gpu") or item.get_closest_marker("kernel"))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make little garbage, and looking for it takes a fifth of the collection's time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


def pytest_collection_modifyitems(items):
    import torch

    if ON_GPU and not torch.cuda.is_available():
        raise pytest.UsageError(
            "TEST_DEVICE is cuda, and torch finds no GPU. Try tests/simulated_gpu/run pytest."
        )
    if TEST_DEVICE:
        items[:] = [item for item in items if is_for_a_gpu(item) == ON_GPU]


def pytest_collection_finish():
    import preloaded  # noqa: F401
    import torch

    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    import tiny

    # Late imports and the compiler's caches would slow each test's collections more than the last.
    tiny.freeze_survivors()
    if item.get_closest_marker("gpu") and not ON_GPU:
        pytest.skip("needs a GPU, and TEST_DEVICE=cuda")
    if item.get_closest_marker("simulated") and not simulated_gpu.is_active():
        pytest.skip("needs the simulated GPU")
    if item.get_closest_marker("real_vllm"):
        if not importlib.util.find_spec("vllm"):
            pytest.skip("needs the vllm extra")
        if not ON_GPU:
            import vllm_on_cpu  # noqa: F401


@pytest.fixture
def real_kernels(monkeypatch):
    """Makes the simulated GPU interpret the Triton kernels, instead of running their references."""
    if simulated_gpu.is_active():
        monkeypatch.setattr("simulated_gpu.quick.is_on", False)


@pytest.fixture(autouse=True)
def real_kernels_in_kernel_tests(request):
    if request.node.get_closest_marker("kernel"):
        request.getfixturevalue("real_kernels")


@pytest.fixture(autouse=True)
def fresh_warnings():
    from deepspeed_rl.errors import warn_once

    warn_once.cache_clear()


@pytest.fixture(autouse=True)
def no_hidden_fallback(request):
    """The self-test replaces a broken fast path, so a test of that path would still pass."""
    from deepspeed_rl.kernels import fallbacks

    fallbacks.failed.clear()
    yield
    assert not fallbacks.failed or request.node.get_closest_marker("falls_back")


@pytest.fixture(scope="session")
def tokenizer():
    import tiny

    return tiny.tokenizer()


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    """A folder with a model, data and a reward, as a user would have them."""
    import tiny

    return tiny.write_project(tmp_path_factory.mktemp("project"))


@pytest.fixture(scope="session")
def chatml():
    import tiny

    return tiny.chatml_tokenizer()


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory, chatml):
    """The folder of a model that takes any text."""
    import tiny

    folder = tmp_path_factory.mktemp("chat_model")
    tiny.chatml_model().save_pretrained(folder)
    chatml.save_pretrained(folder)
    return str(folder)


@pytest.fixture
def scripted(chatml):
    """Makes runners over the stub engine, and closes them."""
    from deepspeed_rl import RolloutConfig, SamplingConfig, WorkflowRunner, build_rollout

    with contextlib.ExitStack() as stack:

        def make(replies="ok", tokenizer=chatml, new_tokens=200, context=None, **options):
            engine = build_rollout(
                RolloutConfig("stub", kv_cache_tokens=context), None, tokenizer, replies=replies
            )
            return stack.enter_context(
                WorkflowRunner(engine, SamplingConfig(new_tokens), **options)
            )

        yield make


@pytest.fixture
def config(project, tmp_path):
    import tiny

    return tiny.config(project, tmp_path / "run")


@pytest.fixture
def captured_graphs(monkeypatch):
    """The CUDA graphs that the test captures."""
    import captures

    return captures.watch_graphs(monkeypatch.setattr)
