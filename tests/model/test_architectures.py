"""The fast path on each architecture, against the model's own forward pass on single examples."""

import copy

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from lora import convert_linear_layer_to_lora
from tests import reference
from tests.tiny import ARCHITECTURES, PADDED, PRECISIONS, VOCABULARY, error, make_model
from tests.transformed import transform
from utils.data.batching.packing import collate
from utils.data.examples import Examples
from utils.model.comparison import choose_path
from utils.model.objective import Objective

RANDOM = np.random.default_rng(0)
EXAMPLES = Examples.from_lists([RANDOM.integers(VOCABULARY, size=n).tolist() for n in (23, 2, 41, 9, 23)])


def fast(model, device="cpu", dtype=torch.float32):
    model = copy.deepcopy(model)
    transformed = transform(model)
    model.to(device)
    objective = Objective(transformed, dtype)

    def run(batch):
        return objective(batch.to(torch.device(device)))

    notes = choose_path(objective, run, EXAMPLES, longest=41)
    return objective.train(), run, " ".join(notes)


def assert_exact(model, objective, run, dtype=torch.float32):
    rows = reference.rows_of(EXAMPLES)
    want = reference.mean_loss(model, rows) * EXAMPLES.loss_mask.sum()
    got = run(collate(EXAMPLES, range(len(rows)), objective.packed))
    (want + got.cpu()).backward()
    ours, theirs = (torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (objective.model, model))
    assert error(got, want) < {torch.float32: 1e-6, torch.float16: 2e-4, torch.bfloat16: 2e-3}[dtype]
    # A ReLU whose input rounds across zero changes its whole gradient, which sets the 16-bit bounds.
    assert error(ours, theirs) < {torch.float32: 1e-5, torch.float16: 3e-2, torch.bfloat16: 8e-2}[dtype]


@pytest.mark.parametrize(("device", "dtype"), PRECISIONS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_loss_and_gradients_match_the_models_own(architecture, device, dtype):
    model = make_model(architecture)
    objective, run, notes = fast(model, device, dtype)
    assert objective.chunked and objective.packed == (architecture not in PADDED), notes
    assert ("padded" in notes) == (architecture in PADDED)
    objective.blocks.checkpointed = 1
    assert_exact(model, objective, run, dtype)


@pytest.mark.parametrize(("device", "dtype"), PRECISIONS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_changing_one_example_leaves_its_neighbours_alone(architecture, device, dtype):
    objective, run, _ = fast(make_model(architecture), device, dtype)
    states = []
    objective.head.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0]))
    for middle in (0, 4):
        run(collate(EXAMPLES, [3, middle, 2], objective.packed))
    before, after = (hidden.split([8, 22, 40]) for hidden in states)
    assert torch.equal(before[0], after[0]) and torch.equal(before[2], after[2])
    assert error(before[1], after[1]) > 0.1


@pytest.mark.parametrize(
    ("architecture", "change"),
    [
        ("mistral", {"sliding_window": 300}),
        ("gemma2", {"sliding_window": 300}),
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"final_logit_softcapping": None}),
    ],
)
def test_the_windows_and_caps_of_the_test_models_take_effect(architecture, change):
    ids = torch.arange(40)[None]
    assert error(make_model(architecture, **change)(ids).logits, make_model(architecture)(ids).logits) > 0.05


def test_an_unusual_head_keeps_the_models_own_logits():
    def sharpen(module, inputs, output):
        output.logits = output.logits * 1.5

    model = make_model("llama")
    model.register_forward_hook(sharpen)
    objective, run, notes = fast(model)
    assert not objective.chunked and objective.packed and "changes its logits" in notes
    assert_exact(model, objective, run)


def test_a_layer_that_mixes_neighbouring_tokens_is_not_packed():
    def mix(module, inputs, output):
        return output + 1e-2 * torch.nn.functional.pad(output, (0, 0, 1, -1))

    model = make_model("llama")
    model.model.layers[0].mlp.register_forward_hook(mix)
    objective, run, notes = fast(model)
    assert not objective.packed and "affect each other" in notes
    assert_exact(model, objective, run)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("granite", {"logits_scaling": 4.0}),
        ("cohere", {}),
        ("phi", {}),
        ("qwen3", {"head_dim": 16}),
        ("mixtral", {"num_local_experts": 4}),
        ("gptj", {"rotary_dim": 8}),
        ("falcon", {}),
    ],
)
def test_other_architectures_are_exact_on_whichever_path_they_take(kind, options):
    torch.manual_seed(0)
    size = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=VOCABULARY, intermediate_size=96, pad_token_id=None, **size, **options
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    assert_exact(model, *fast(model)[:2])


@pytest.mark.parametrize("architecture", ["opt", "llama", "gpt2"])
def test_a_micro_batch_reads_nothing_back_and_never_holds_all_logits(architecture):
    objective, run, _ = fast(make_model(architecture), dtype=torch.bfloat16)
    objective.head.tokens_per_chunk = 16
    calls, logit_rows = set(), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if any(isinstance(argument, torch.Tensor) and argument.numel() > 1 for argument in args):
                calls.add(function.overloadpacket.__name__)
            if (
                isinstance(result, torch.Tensor)
                and result.shape[-1:] == (VOCABULARY,)
                and not function.is_view
            ):
                logit_rows.append(result.numel() // VOCABULARY)
            return result

    with Watch():
        run(collate(EXAMPLES, range(5), packed=True)).backward()
    assert "mm" in calls and not calls & {"nonzero", "any", "all", "equal", "max", "masked_select", "index"}
    assert 0 < max(logit_rows) <= 16


@pytest.mark.parametrize("architecture", ["opt", "llama"])
def test_all_blocks_and_lengths_share_one_compilation(architecture, monkeypatch):
    graphs, compile_with = [], torch.compile

    def counting(graph, inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(
        torch, "compile", lambda code, **options: compile_with(code, backend=counting, **options)
    )
    torch.compiler.reset()
    model = convert_linear_layer_to_lora(make_model(architecture, num_hidden_layers=6), "layers.", 4)
    objective, run, _ = fast(model)
    objective.blocks.compiled = True
    for chosen in ([0, 3], [0, 1, 2, 3]):
        run(collate(EXAMPLES, chosen, packed=True)).backward()
    assert 0 < len(graphs) < 6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["gemma3", "gemma4"])
def test_a_wrapper_has_the_softcap_of_its_text_configuration_if_it_applies_that(kind, dtype):
    torch.manual_seed(0)
    text = {"vocab_size": VOCABULARY, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    text |= {
        "head_dim": 16,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "final_logit_softcapping": 30.0,
    }
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    if kind == "gemma4":
        text |= {
            "global_head_dim": 16,
            "vocab_size_per_layer_input": VOCABULARY,
            "hidden_size_per_layer_input": 8,
        }
        vision = None
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.lm_head.weight.data.mul_(12)
    objective, run, notes = fast(model, dtype=dtype)
    assert objective.chunked, notes
    want = reference.mean_loss(model, reference.rows_of(EXAMPLES)) * EXAMPLES.loss_mask.sum()
    got = run(collate(EXAMPLES, range(len(EXAMPLES)), objective.packed))
    assert error(got, want) < (1e-5 if dtype == torch.float32 else 2e-3)


def test_a_mild_cap_that_no_configuration_names_is_seen_in_bf16():
    def cap(module, inputs, output):
        output.logits = torch.tanh(output.logits / 30) * 30

    model = make_model("llama")
    model.register_forward_hook(cap)
    objective, _, notes = fast(model, dtype=torch.bfloat16)
    assert not objective.chunked and "changes its logits" in notes
