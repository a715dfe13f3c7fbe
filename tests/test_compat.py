"""Fails when a dependency moves a private name that we use, or we use one outside compat/."""

import ast
import copy
import inspect
import os
import re
import sys

import pytest
import tiny
import torch
import transformers
from packaging.requirements import Requirement
from packaging.version import Version
from torch import nn

from deepspeed_rl.compat import deepspeed as deepspeed_compat
from deepspeed_rl.compat import peft as peft_compat
from deepspeed_rl.compat import ray as ray_compat
from deepspeed_rl.compat import torch as torch_compat
from deepspeed_rl.compat import transformers as transformers_compat

DEPENDENCIES = ("deepspeed", "peft", "ray", "torch", "transformers")
PACKAGE = tiny.ROOT / "deepspeed_rl"


def test_torch_module_tables():
    module = nn.Linear(2, 3)
    module.register_buffer("scratch", torch.ones(1), persistent=False)
    module.first = nn.ReLU()
    module.second = module.first
    assert list(torch_compat.get_parameter_table(module)) == ["weight", "bias"]
    assert list(torch_compat.get_buffer_table(module)) == ["scratch"]
    assert torch_compat.get_non_persistent_buffer_names(module) == {"scratch"}
    assert list(torch_compat.get_submodule_table(module)) == ["first", "second"]

    torch_compat.set_parameter_table(module, {"other": module.bias})
    assert [name for name, _ in module.named_parameters()] == ["other"]

    setattr(module, torch_compat.COMPILED_CALL_ATTRIBUTE, lambda: "compiled")
    assert module() == "compiled"


def test_torch_tensor_internals():
    parameter = nn.Parameter(torch.ones(2))
    assert torch_compat.get_gradient_hook_tables(parameter) == []
    handles = [parameter.register_hook(print), parameter.register_post_accumulate_grad_hook(print)]
    tables = torch_compat.get_gradient_hook_tables(parameter)
    assert [list(table) for table in tables] == [[handle.id] for handle in handles]

    tensor = torch.ones(1, 2)
    before = torch_compat.get_tensor_version(tensor)
    tensor.add_(1)
    assert torch_compat.get_tensor_version(tensor) == before + 1
    assert torch_compat.builtin_linear(tensor, torch.ones(1, 2)).item() == 4


def test_torch_backends():
    with torch_compat.disable_cudnn():
        assert not torch.backends.cudnn.enabled
    assert torch.backends.cudnn.enabled
    assert isinstance(torch_compat.cpu_has_bf16_matmul(), bool)


def test_torch_flash_attention_takes_the_arguments_that_we_pass():
    def list_arguments(operation):
        return [argument.name for argument in operation.default._schema.arguments]

    layout = ["cum_seq_q", "cum_seq_k", "max_q", "max_k", "dropout_p", "is_causal"]
    keywords = {"scale", "window_size_left", "window_size_right"}
    forward = list_arguments(torch.ops.aten._flash_attention_forward)
    assert forward[:10] == ["query", "key", "value", *layout, "return_debug_mask"]
    backward = list_arguments(torch.ops.aten._flash_attention_backward)
    assert backward[:12] == ["grad_out", "query", "key", "value", "out", "logsumexp", *layout]
    assert keywords <= set(forward) & set(backward)


def test_torch_compiler_settings():
    with torch_compat.patch_recompile_limit(77), torch_compat.patch_duck_shapes_off():
        assert torch._dynamo.config.recompile_limit == 77
        assert not torch.fx.experimental._config.use_duck_shape
    assert not torch_compat.is_dynamo_disabled()
    with torch._dynamo.config.patch(disable=True):
        assert torch_compat.is_dynamo_disabled()
    assert torch_compat.inductor_has_option("triton.mix_order_reduction")
    assert torch_compat.inductor_has_option("triton.decompose_sort_ops")
    assert not torch_compat.inductor_has_option("triton.no_such_option")


@pytest.fixture(scope="module")
def moe_model():
    return tiny.model("mixtral", num_hidden_layers=1, num_local_experts=4)


def test_transformers_implementations(moe_model):
    config = copy.deepcopy(moe_model.config)
    assert transformers_compat.get_attention_implementation(config) == "eager"
    transformers_compat.set_attention_implementation(config, "sdpa")
    transformers_compat.set_experts_implementation(config, "batched_mm")
    model = transformers.MixtralForCausalLM(config)
    assert model.model.layers[0].self_attn.config._attn_implementation == "sdpa"
    assert model.get_experts_implementation()[""] == "batched_mm"
    assert transformers_compat.get_experts_implementation(config) == "batched_mm"
    assert transformers_compat.supports_sdpa(model)
    assert not transformers_compat.get_ignored_weight_patterns(model)


def test_transformers_experts(moe_model):
    experts = moe_model.model.layers[0].mlp.experts
    gated = transformers_compat.apply_expert_gate(experts, torch.tensor([[1.0, 3.0]]))
    assert gated.item() == pytest.approx(3 * torch.sigmoid(torch.tensor(1.0)).item())
    assert transformers_compat.has_silu_gate(experts)
    source = inspect.getsource(transformers.integrations.moe)
    assert "self._apply_post_expert_norm(proj_out, expert_ids)" in source

    weights = transformers_compat.to_checkpoint_weights(moe_model, moe_model.state_dict())
    assert "model.layers.0.block_sparse_moe.experts.3.w1.weight" in weights


def test_transformers_marks_loaded_weights(project):
    assert not transformers_compat.is_loaded_weight(nn.Parameter(torch.ones(1)))
    environment = dict(os.environ)
    with transformers_compat.load_weights_synchronously():
        (variable,) = os.environ.keys() - environment.keys()
        model = transformers.AutoModelForCausalLM.from_pretrained(project / "model")
    assert variable not in os.environ
    assert f'"{variable}"' in inspect.getsource(transformers.core_model_loading)
    assert transformers_compat.is_loaded_weight(model.model.norm.weight)


def test_transformers_hub_kernels(moe_model):
    kernels = pytest.importorskip("kernels")
    hub_kernels = transformers.integrations.hub_kernels
    modules = [
        transformers.modeling_utils,
        hub_kernels,
        inspect.getmodule(kernels.replace_kernel_forward_from_hub),
    ]
    source = "".join(inspect.getsource(module) for module in modules)
    for name in transformers_compat.HUB_KERNEL_ATTRIBUTES:
        assert re.search(rf"\b{name}\b", source), name
    attention = moe_model.model.layers[0].self_attn
    assert getattr(attention, transformers_compat.KERNEL_FUNCTIONS_ATTRIBUTE)

    # Both patches work only while transformers calls these functions by their global names.
    assert "get_kernel_hub(" in source
    with transformers_compat.patch_hub_kernel_loader(print):
        assert hub_kernels.get_kernel_hub is print
    assert hub_kernels.get_kernel_hub is not print
    assert "is_torchdynamo_exporting()" in inspect.getsource(hub_kernels)
    with transformers_compat.without_package_kernels():
        assert hub_kernels.is_torchdynamo_exporting()


def test_transformers_text_helpers():
    for name in transformers_compat.TOKENIZER_DECODE_METHODS:
        assert callable(getattr(transformers.PreTrainedTokenizerFast, name))
    assert transformers_compat.get_byte_level_alphabet()[ord(" ")] == "Ġ"
    docstring = "Adds.\n\nArgs:\n    a: The first.\n\nReturns:\n    The sum."
    parts = transformers_compat.parse_tool_docstring(docstring)
    assert parts == ("Adds.", {"a": "The first."}, "The sum.")


def test_peft_adapter_switch():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    assert peft_compat.is_target_module(config, "layers.0.q_proj")
    assert not peft_compat.is_target_module(config, "layers.0.k_proj")
    peft_model = peft.get_peft_model(tiny.model(), config)
    assert not peft_compat.is_prompt_learning(peft_model)

    layer = peft_model.get_base_model().model.layers[0].self_attn.q_proj
    assert peft_compat.has_active_adapter_switch(layer)
    assert not peft_compat.has_active_adapter_switch(layer.base_layer)
    assert peft_compat.get_active_adapter(layer) == ["default"]
    x = torch.ones(1, 32)
    assert not layer(x).equal(layer.base_layer(x))
    peft_compat.set_active_adapter(layer, [])
    assert layer(x).equal(layer.base_layer(x))

    peft_compat.copy_adapter([layer], "default", "second")
    peft_compat.set_active_adapter(layer, ["default"])
    expected = layer(x)
    layer.lora_B["default"].weight.data.zero_()
    peft_compat.set_active_adapter(layer, ["second"])
    assert layer(x).equal(expected)
    peft_compat.delete_adapter([layer], "second")
    assert list(layer.lora_A) == list(layer.scaling) == ["default"]

    with peft_compat.skip_injection():
        wrapped = peft.PeftModel(tiny.model(), config)
    assert not any(map(peft_compat.has_active_adapter_switch, wrapped.modules()))


def test_peft_prompt_tuning_and_expert_adapters(moe_model):
    peft = pytest.importorskip("peft")
    prompt_tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    assert peft_compat.is_prompt_learning(peft.get_peft_model(tiny.model(), prompt_tuning))

    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.down_proj"])
    model = peft.get_peft_model(copy.deepcopy(moe_model), config).get_base_model()
    assert peft_compat.has_swapped_features(model.model.layers[0].mlp.experts)


def test_ray_api_server_and_cluster_switch():
    """No Ray is started. The patches work only while Ray's own code goes through these names."""
    node = pytest.importorskip("ray._private.node")
    from ray._private import ray_constants, services

    assert "self.start_api_server(" in inspect.getsource(node)
    assert "ray_constants.ENABLE_RAY_CLUSTER" in inspect.getsource(services)
    original = node.Node.start_api_server
    with ray_compat.keep_ray_local():
        assert node.Node.start_api_server is not original
        assert ray_constants.ENABLE_RAY_CLUSTER is False
    assert node.Node.start_api_server is original


def test_deepspeed_names():
    """The runs in tests/checkpoint and tests/trainer check what these names do."""
    import deepspeed
    from deepspeed.checkpoint import ds_to_universal
    from deepspeed.runtime import config, engine
    from deepspeed.runtime.fp16 import fused_optimizer
    from deepspeed.runtime.zero import parameter_offload, partition_parameters, stage_1_and_2

    expected = {
        partition_parameters: [
            "param.ds_tensor =",
            "param.ds_secondary_tensor =",
            "param.ds_shape =",
            "param.ds_process_group =",
            "param.convert_to_zero_parameters =",
            "param.ds_tensor.final_location =",
        ],
        engine: ["self._config.load_universal_checkpoint"],
        config: ["self.load_universal_checkpoint ="],
        fused_optimizer: ["self.loss_scale_config.cur_scale"],
        stage_1_and_2: ["self.clip_grad ="],
    }
    for module, fragments in expected.items():
        source = inspect.getsource(module)
        assert [fragment for fragment in fragments if fragment not in source] == []

    assert "deepspeed_shm_comm" in deepspeed.ops.__compatible_ops__
    assert deepspeed_compat.get_hpz_process_group() is None
    assert not deepspeed_compat.is_cuda_op_builder(object())
    assert deepspeed_compat.is_cuda_op_builder(
        deepspeed.ops.op_builder.fused_adam.FusedAdamBuilder()
    )

    module = nn.ReLU()
    parameter_offload.FWD_MODULE_STACK.append(module)
    deepspeed_compat.remove_from_forward_stack({module})
    assert module not in parameter_offload.FWD_MODULE_STACK

    read_arguments = set(re.findall(r"\bargs\.(\w+)", inspect.getsource(ds_to_universal)))
    our_source = inspect.getsource(deepspeed_compat.convert_to_universal)
    assert read_arguments <= set(re.findall(r"(\w+)=", our_source))


def list_private_names(path):
    """Returns the attributes, imports and strings of a file that begin with one underscore."""
    names = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute):
            is_own = isinstance(node.value, ast.Name) and node.value.id == "self"
            if not is_own:
                names.add(node.attr)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            if re.fullmatch(r"[\w.]+", node.value):
                names.update(node.value.split("."))
        elif isinstance(node, ast.ImportFrom):
            names.update((node.module or "").split("."))
        elif isinstance(node, ast.alias):
            names.update(node.name.split("."))
    return {name for name in names if re.match(r"(_|ds_)[a-zA-Z]", name)}


def test_the_private_names_in_compat_are_used_nowhere_else():
    compat_files = set(PACKAGE.glob("compat/*.py"))
    gathered = set()
    for path in compat_files:
        gathered |= list_private_names(path)
    assert {"_dynamo", "_parameters", "_private", "_active_adapter", "ds_tensor"} <= gathered
    # Our own classes have attributes of these names too.
    gathered -= {"_buffers", "_config", "_decode"}
    # kernels/ is a link, which rglob does not follow in every version of Python.
    other_files = {*PACKAGE.rglob("*.py"), *PACKAGE.glob("kernels/*.py")} - compat_files
    uses = {str(path): list_private_names(path) & gathered for path in other_files}
    assert {path: names for path, names in uses.items() if names} == {}


@pytest.mark.parametrize("name", DEPENDENCIES)
def test_the_upper_bound_is_the_minor_release_after_the_tested_one(name):
    constraints = (tiny.ROOT / "constraints.txt").read_text()
    tested = Version(re.search(rf"^{name}==(.+)$", constraints, re.MULTILINE)[1])
    texts = re.findall(rf'"({name}[<>=][^"]*)"', (tiny.ROOT / "setup.py").read_text())
    assert texts
    for text in texts:
        specifier = Requirement(text).specifier
        assert tested in specifier
        assert f"{tested.major}.{tested.minor + 1}" not in specifier


IMPORT_ONE_AT_A_TIME = """
import importlib, sys
for name in "peft", "ray", "deepspeed", "torch", "transformers":
    importlib.import_module(f"deepspeed_rl.compat.{name}")
    print(name, sorted(sys.modules.keys() & set(sys.argv[1:])))
"""


@pytest.mark.slow
def test_a_file_of_compat_imports_no_other_dependency():
    result = tiny.run(sys.executable, "-c", IMPORT_ONE_AT_A_TIME, *DEPENDENCIES)
    tiny.assert_succeeded(result)
    assert result.stdout.splitlines() == [
        "peft []",
        "ray []",
        "deepspeed []",
        "torch ['torch']",
        "transformers ['torch']",
    ]
