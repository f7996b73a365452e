"""Each step of the memory plan gives the gradients of keeping everything, and holds what was measured."""

import copy

import pytest
import torch
import transformers

from benchmarks.on_paper import random_examples
from tests.model.families import FAMILIES, make_family
from tests.tiny import error, make_model
from tests.transformed import collate, summed_loss, transform
from utils.machine import memory_plan
from utils.machine.memory_plan import Keeping, Path
from utils.model import host_inputs
from utils.model.activations import ActivationMeter
from utils.model.attention import tiled_masks
from utils.model.comparison import choose_path
from utils.model.hollow import Allocations, HollowAllocations
from utils.model.objective import Objective
from utils.model.transforms.base import Placement
from utils.settings import Settings

EXAMPLES = random_examples([23, 2, 41, 9])
STEPS = {
    "recomputed": Keeping(recomputes=True),
    "checkpointed": Keeping(recomputes=True, checkpointed_blocks=3),
    "tiled": Keeping(recomputes=True, checkpointed_blocks=3, tiled=True),
    "on the host": Keeping(recomputes=True, checkpointed_blocks=3, tiled=True, host_inputs=3),
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    for device in ("cpu", "cuda"):
        monkeypatch.setitem(memory_plan.TILE_TOKENS, device, 17)
    monkeypatch.setattr(host_inputs, "_PIECE_BYTES", 2**13)


def three_blocks(name, **changes):
    return (make_family if name in FAMILIES else make_model)(name, num_hidden_layers=3, **changes)


def objective_of(model, device, examples=EXAMPLES, host_embeddings=False, **settings):
    transformed = transform(copy.deepcopy(model), Settings(model_name_or_path="model", **settings))
    for layer in transformed.adapters.layers.values():
        torch.nn.init.normal_(layer.lora_left_weight, std=0.3)
    transformed.place(Placement(torch.float32, torch.device(device), host_embeddings=host_embeddings))
    objective = Objective(transformed, torch.float32)
    choose_path(objective, lambda batch: objective(batch.to(torch.device(device))), examples, 41)
    return objective.train()


def gradient_of(objective, keeping, device, examples=EXAMPLES):
    objective.follow(keeping, device)
    objective.zero_grad()
    torch.manual_seed(5)
    objective(
        collate(examples, range(len(examples)), objective.path.packed).to(torch.device(device))
    ).backward()
    return torch.cat([p.grad.flatten() for p in objective.model.parameters() if p.grad is not None])


def own_gradient(model, examples=EXAMPLES):
    summed_loss(model, examples).backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["opt", "llama", "gemma2", "gpt2", "bloom", "qwen3_moe", "gpt_oss", "jamba"])
def test_each_step_gives_the_models_own_gradient(name, device):
    model = three_blocks(name)
    objective, want = objective_of(model, device), own_gradient(model)
    assert objective.path.tiles_mlps
    for step, keeping in STEPS.items():
        assert error(gradient_of(objective, keeping, device), want) < 1e-5, step


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_adapters_and_a_routers_loss_with_the_embeddings_on_the_host(name, device):
    model = three_blocks(name)
    want = gradient_of(objective_of(model, device, lora_dim=4), Keeping(), device)
    objective = objective_of(model, device, host_embeddings=True, lora_dim=4)
    assert (
        objective.model.get_input_embeddings().weight.is_cpu and objective.transformed.host_embeddings.table
    )
    for step, keeping in STEPS.items():
        assert error(gradient_of(objective, keeping, device), want) < 1e-5, step


def test_with_dropout_the_gradient_is_that_of_the_loss():
    """Tiles draw other masks than a whole MLP, so the reference is a finite difference."""
    objective = objective_of(three_blocks("gpt2", resid_pdrop=0.3, attn_pdrop=0.3), "cpu")
    gradient, batch = gradient_of(objective, STEPS["on the host"], "cpu"), collate(EXAMPLES, range(4), True)
    parameters = list(objective.model.parameters())
    start, losses = torch.nn.utils.parameters_to_vector(parameters), []
    for shift in (3e-3, -3e-3):
        torch.nn.utils.vector_to_parameters(start + shift * gradient / gradient.norm(), parameters)
        torch.manual_seed(5)
        losses.append(objective(batch).item())
    assert (losses[0] - losses[1]) / 6e-3 == pytest.approx(gradient.norm().item(), rel=2e-3)


def test_a_checkpointed_block_in_tiles_runs_its_mlp_only_twice():
    objective, rows = objective_of(three_blocks("gpt-neox"), "cpu"), []
    layer = objective.model.gpt_neox.layers[0].mlp.dense_4h_to_h
    layer.register_forward_hook(lambda _, inputs, __: rows.append(inputs[0].shape[-2]))
    gradient_of(objective, STEPS["tiled"], "cpu")
    assert max(rows) == 17 and sum(rows) == 2 * collate(EXAMPLES, range(4), True).input_ids.numel()


def test_an_mlp_that_mixes_tokens_is_not_tiled(monkeypatch):
    model = three_blocks("gpt-neox")
    kind = type(model.gpt_neox.layers[0].mlp)
    own = kind.forward
    monkeypatch.setattr(kind, "forward", lambda self, x: own(self, x).cumsum(1))
    objective = objective_of(model, "cpu")
    assert not objective.path.tiles_mlps
    assert error(gradient_of(objective, STEPS["tiled"], "cpu"), own_gradient(model)) < 1e-5


def test_the_padded_path_makes_its_masks_a_tile_at_a_time(monkeypatch):
    monkeypatch.setattr(tiled_masks, "_TILE_QUERIES", 7)
    model, sdpa, shapes = three_blocks("llama4_text", attention_chunk_size=10), tiled_masks.sdpa_mask, []
    want = own_gradient(model)
    model.set_attn_implementation("sdpa")
    objective = objective_of(model, "cpu")
    assert objective.path.tiles_masks and not objective.path.packed
    monkeypatch.setattr(
        tiled_masks, "sdpa_mask", lambda **given: shapes.append(mask := sdpa(**given)) or mask
    )
    assert error(gradient_of(objective, Keeping(), "cpu"), want) < 1e-5
    assert max(mask.shape[2] for mask in shapes if mask is not None) == 7


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("llama", Path(True, True, True)),
        ("gemma2", Path(True, True)),
        ("qwen3_moe", Path(True, True, True)),
        ("jamba", Path(chunked=True)),
        ("bloom", Path()),
    ],
)
def test_hollow_blocks_hold_what_the_whole_model_does(name, path, monkeypatch):
    monkeypatch.setitem(memory_plan.TILE_TOKENS, "cpu", 100)
    model, settings = three_blocks(name, hidden_size=256), Settings(model_name_or_path="model", lora_dim=4)
    with torch.device("meta"):
        meta = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(model.config))
    meter = ActivationMeter(transform(meta, settings), torch.float32, "cpu")
    transformed = transform(model, settings)
    transformed.place(Placement(torch.float32, torch.device("cpu")))
    objective = Objective(transformed, torch.float32).train()
    objective.take(path)
    objective.router_loss = None
    batch = collate(random_examples([60] * 8), range(8), path.packed)
    for keeping in (Keeping(), STEPS["recomputed"], STEPS["tiled"]):
        objective.follow(keeping, "cpu")
        with Allocations() as allocations:
            objective(batch).backward()
        measured = meter.measure(path, keeping, True, batch)
        predicted = (measured.peaks + measured.kept.cumsum() - measured.kept).max()
        assert predicted == pytest.approx(allocations.peak(0, allocations.now), rel=0.15), keeping


def test_hollow_tensors_are_counted_and_cost_nothing():
    with HollowAllocations() as allocations:
        scores = torch.ones(2**17, 8) @ torch.ones(8, 2**17)
        assert (torch.arange(4.0) + 1).sum() == 10
        del scores
    assert allocations.peak(0, allocations.now) == pytest.approx(2**36, rel=1e-3)
