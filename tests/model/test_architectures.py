"""The fast path on each architecture, against the model's own forward pass on single examples."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from lora import convert_linear_layer_to_lora
from tests import reference
from tests.tiny import ARCHITECTURES, PADDED, PRECISIONS, VOCABULARY, error, make_model, write_model
from tests.transformed import collate, summed_loss, transform
from utils.data.examples import Examples
from utils.model.attention.layout import Packing
from utils.model.comparison import choose_path
from utils.model.configuration import load_config
from utils.model.loading import load_model
from utils.model.objective import Objective
from utils.settings import Settings

RANDOM = np.random.default_rng(0)
EXAMPLES = Examples.from_lists([RANDOM.integers(VOCABULARY, size=n).tolist() for n in (23, 2, 41, 9, 23)])

_GATED = ARCHITECTURES["llama"][1] | {"head_dim": 32}
MORE_LLAMAS = {
    "qwen3": (transformers.Qwen3Config, _GATED),
    "gemma": (transformers.GemmaConfig, _GATED),
    "gemma3": (
        transformers.Gemma3TextConfig,
        _GATED
        | {
            "sliding_window": 5,
            "layer_types": ["sliding_attention", "full_attention"],
            "query_pre_attn_scalar": 32,
        },
    ),
}


def fast(model, device="cpu", dtype=torch.float32, examples=EXAMPLES):
    model = copy.deepcopy(model)
    transformed = transform(model)
    model.to(device)
    objective = Objective(transformed, dtype)

    def run(batch):
        return objective(batch.to(torch.device(device)))

    notes = choose_path(objective, run, examples, longest=41)
    return objective.train(), run, " ".join(notes)


def assert_exact(model, objective, run, dtype=torch.float32, examples=EXAMPLES):
    want = summed_loss(model, examples)
    got = run(collate(examples, range(len(examples)), objective.path.packed))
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
    assert objective.path.chunked and objective.path.packed == (architecture not in PADDED), notes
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
        run(collate(EXAMPLES, [3, middle, 2], objective.path.packed))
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


def branching_examples():
    """Identical ones, a prefix of another, a scored token at a branch, and one text under several masks."""
    stem = RANDOM.integers(1, VOCABULARY, size=30).tolist()
    rows = [
        stem,
        stem,
        stem[:11],
        [*stem[:20], 0, 5, 6],
        [*stem[:20], 0, 5, 7, 8],
        [*stem[:2], 0, 9],
        stem,
        [0, 1],
        stem,
    ]
    examples = Examples.from_lists(rows)
    for index, unscored in {3: slice(19), 4: slice(23), 6: slice(4, 25), 8: slice(13, None)}.items():
        examples[index][1][unscored] = False
    examples.loss_mask[examples.offsets[1] : examples.offsets[1] + 20] = False
    return examples


@pytest.mark.parametrize(("device", "dtype"), PRECISIONS)
@pytest.mark.parametrize("architecture", [*sorted(ARCHITECTURES.keys() - PADDED), *MORE_LLAMAS])
def test_shared_prefixes_and_the_scored_last_block_change_no_gradient(
    architecture, device, dtype, monkeypatch
):
    monkeypatch.setitem(ARCHITECTURES, architecture, (ARCHITECTURES | MORE_LLAMAS)[architecture])
    model, examples = make_model(architecture), branching_examples()
    objective, run, notes = fast(model, device, dtype, examples)
    assert objective.path.shares_prefixes and objective.path.scored_last_block and not notes
    assert len(objective.last_packing.for_last_block.queries) < len(objective.last_packing.positions)
    assert objective.path.fused_blocks == (architecture not in ("gpt2", "gpt-neox"))
    objective.blocks.checkpointed = 2 * (dtype == torch.float32)
    batch = collate(examples, range(len(examples)), packed=True, share=True)
    assert batch.input_ids.numel() == 48 and len(batch.label_counts)
    assert_exact(model, objective, lambda _: run(batch), dtype, examples)


def test_the_last_block_computes_only_the_scored_rows():
    examples = Examples.from_lists([list(range(1, 65))])
    examples.loss_mask[:48] = False
    objective, run, _ = fast(make_model("llama"), examples=examples)
    rows = {}
    for name, layer in objective.model.model.layers[-1].named_modules():
        if name.endswith("_proj"):
            layer.forward = partial(
                lambda name, own, x: rows.update({name: x.shape[1]}) or own(x), name, layer.forward
            )
    run(collate(examples, [0], packed=True))
    assert len(rows) == 7 and all(
        count == (64 if "k_" in name or "v_" in name else 16) for name, count in rows.items()
    )


def test_what_fails_the_comparison_of_sharing_falls_back_to_plain_packing(monkeypatch):
    def without_the_prefix(self):
        return np.repeat(
            [*self._branch_starts[1:], len(self.positions)],
            np.diff([*self._branch_starts, len(self.positions)]),
        )

    monkeypatch.setattr(Packing, "subtree_ends", property(without_the_prefix))
    model = make_model("llama")
    objective, run, notes = fast(model, dtype=torch.bfloat16)
    assert (
        objective.path.packed
        and not objective.path.shares_prefixes
        and "shared prefixes once for each" in notes
    )
    assert_exact(model, objective, run, torch.bfloat16)


def test_a_block_that_is_not_what_its_class_says_keeps_its_own_code():
    model = make_model("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: 2 * output)
    objective, run, notes = fast(model)
    assert (
        objective.path.shares_prefixes and not objective.path.fused_blocks and "runs its own blocks" in notes
    )
    assert_exact(model, objective, run)


def test_the_fast_layers_outlast_a_switch_to_training(tmp_path):
    settings = Settings(model_name_or_path=str(write_model(tmp_path, "llama")))
    model = transform(load_model(load_config(settings), settings)).model
    with torch.autocast("cpu", torch.bfloat16):  # the model's own norm would return fp32, as its weight is
        assert model.train().model.norm(torch.ones(64, dtype=torch.bfloat16)).dtype == torch.bfloat16


def test_an_unusual_head_keeps_the_models_own_logits():
    def sharpen(module, inputs, output):
        output.logits = output.logits * 1.5

    model = make_model("llama")
    model.register_forward_hook(sharpen)
    objective, run, notes = fast(model)
    assert not objective.path.chunked and objective.path.packed and "changes its logits" in notes
    assert_exact(model, objective, run)


def test_a_layer_that_mixes_neighbouring_tokens_is_not_packed():
    def mix(module, inputs, output):
        return output + 1e-2 * torch.nn.functional.pad(output, (0, 0, 1, -1))

    model = make_model("llama")
    model.model.layers[0].mlp.register_forward_hook(mix)
    objective, run, notes = fast(model)
    assert not objective.path.packed and "affect each other" in notes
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
    assert objective.path.chunked, notes
    want = reference.mean_loss(model, reference.rows_of(EXAMPLES)) * EXAMPLES.loss_mask.sum()
    got = run(collate(EXAMPLES, range(len(EXAMPLES)), objective.path.packed))
    assert error(got, want) < (1e-5 if dtype == torch.float32 else 2e-3)


def test_a_mild_cap_that_no_configuration_names_is_seen_in_bf16():
    def cap(module, inputs, output):
        output.logits = torch.tanh(output.logits / 30) * 30

    model = make_model("llama")
    model.register_forward_hook(cap)
    objective, _, notes = fast(model, dtype=torch.bfloat16)
    assert not objective.path.chunked and "changes its logits" in notes
