"""Two nodes on loopback, each with its own launcher, token cache, data and output folder.

Starting them is slow, so one launch makes all the runs. As a program, this file is one node's part.
"""

import json
import shutil
import sys
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest.mock import patch

import pytest

from tests import reference
from tests.resuming import assert_identical, assert_same_update, checkpoints_in, summary_of
from tests.runs import comm, command, free_port, launcher, node_launcher, signal_in, started, train_here
from tests.tiny import write_data
from utils.console import end_process
from utils.data.batching.prefixes import Prefixes
from utils.errors import Stopped, UserError
from utils.machine.ranks import Ranks
from utils.output import export, merged
from utils.training import stopping, trainer

STAGES = (0, 2, 3)
NO_DROPOUT = ["--dropout", 0]


def play_node(home, flags):
    rank, said = comm().ranks.rank, {}

    def run(name, *more, stop_in=None):
        # Only the second node is signalled.
        with signal_in(stop_in) if stop_in and rank == 1 else nullcontext():
            try:
                train_here(*flags, "--per_device_train_batch_size", 2, "--output_dir", home / name, *more)
            except (Stopped, UserError) as error:
                said[name] = str(error)

    for stage in STAGES:
        run(f"whole-{stage}", "--zero_stage", stage)
        with patch.object(stopping, "SECONDS_BETWEEN_SYNCS", 0):  # as in steps that take long
            run(f"resumed-{stage}", "--zero_stage", stage, "--max_tokens_per_micro_batch", 45, stop_in=3)
        if stage == 3 and rank == 0:
            shutil.rmtree(home / "resumed-3")  # a new machine takes the first node's place
        run(f"resumed-{stage}", "--zero_stage", stage, "--save_steps", 3)
    run("plain-2", "--zero_stage", 2, *NO_DROPOUT)
    save, write, saved, said["held"] = export.save_merged, merged.write_tensors, [], []

    def writing(tensors, path):
        held = [*saved[0].model.parameters(), *tensors.values()]
        said["held"].append(sum(tensor.numel() for tensor in held))
        write(tensors, path)

    with (
        patch.object(export, "save_merged", lambda *given: saved.append(given[0]) or save(*given)),
        patch.multiple(merged, SHARD_BYTES=1000, write_tensors=writing),
    ):
        run("plain-3", "--zero_stage", 3, *NO_DROPOUT)
    run("moving", "--zero_stage", 3, *NO_DROPOUT, stop_in=6)
    run("shared", "--output_dir", home.parent / "shared", "--max_steps", 2, "--save_steps", 1)
    run("replaced", "--max_steps", 2, "--save_steps", 1)
    run("replaced", "--save_steps", 3, "--overwrite_output_dir", stop_in=3)
    said["kept"] = checkpoints_in(home / "replaced")
    run("replaced", "--save_steps", 3)
    run("unlike", "--data_path", write_data(home / "other", train=13 + rank))

    # At stage 0 a rank that ran out of memory goes on with more micro-batches than the other.
    groups = trainer.Trainer.groups

    def with_empty_batches(self, examples, *given):
        first, second = groups(self, examples, *given)
        return [first, second + [Prefixes.of(examples, [], share=False)] * 2]

    more_batches = patch.object(trainer.Trainer, "groups", with_empty_batches)
    with patch.object(stopping, "SECONDS_BETWEEN_SYNCS", 0), more_batches:
        run("uneven", *NO_DROPOUT, stop_in=3)
        run("uneven", *NO_DROPOUT)
    (home / "said.json").write_text(json.dumps(said))


@pytest.fixture(scope="module")
def one_rank(recipe, tmp_path_factory):
    output = tmp_path_factory.mktemp("one-rank")
    train_here(*recipe, *NO_DROPOUT, "--output_dir", output)
    return output


@pytest.fixture(scope="module")
def nodes(recipe, tmp_path_factory):
    root, port = tmp_path_factory.mktemp("nodes"), free_port()
    homes = [root / "node0", root / "node1"]
    with signal_in(3), pytest.raises(Stopped):
        train_here(*recipe, *NO_DROPOUT, "--output_dir", homes[0] / "moving")
    with ExitStack() as stack:
        launchers = []
        for number, home in enumerate(homes):
            words = [*node_launcher(number, port), "-m", "tests.training.test_nodes", home]
            words += [*recipe, "--data_path", write_data(home / "data")]
            launchers.append(
                stack.enter_context(started(*words, env={"XDG_CACHE_HOME": str(home / "cache")}))
            )
        said = [launcher.communicate(timeout=300)[0][-5000:] for launcher in launchers]
    assert [launcher.returncode for launcher in launchers] == [0, 0], "\n".join(said)
    return homes


def said_on(node):
    return json.loads((node / "said.json").read_text())


@pytest.mark.parametrize("stage", [2, 3])
def test_two_nodes_match_one_rank(stage, nodes, one_rank, smooth_folder):
    assert_same_update(nodes[0] / f"plain-{stage}", one_rank, smooth_folder)
    assert all(list(node.glob("cache/step1-sft/tokens-*/*/train.tokens.npy")) for node in nodes)


@pytest.mark.parametrize("stage", STAGES)
def test_both_stop_in_mid_step_for_a_signal_to_one_and_resume_bit_for_bit(stage, nodes):
    name = f"resumed-{stage}"
    for node in nodes:
        assert "Stopped after step 2 of 8" in said_on(node)[name]
        assert checkpoints_in(node / name) == ["finished", "step-000006", "step-000008"]
    assert summary_of(nodes[0] / name)["resumed_after_step"] == 2
    assert_identical(nodes[0] / name, nodes[0] / f"whole-{stage}")


def test_a_run_moves_from_one_rank_to_two_and_back(nodes, recipe, one_rank, smooth_folder):
    output = nodes[1] / "moving"  # this node had none of the first steps
    assert (
        train_here(*recipe, *NO_DROPOUT, "--zero_stage", 1, "--output_dir", output)["resumed_after_step"] == 6
    )
    assert_same_update(output, one_rank, smooth_folder)


def test_ranks_with_unequal_numbers_of_micro_batches_still_agree(nodes, one_rank, smooth_folder):
    assert summary_of(nodes[0] / "uneven")["resumed_after_step"] == 2
    assert_same_update(nodes[0] / "uneven", one_rank, smooth_folder)


def test_zero_3_exports_without_any_process_holding_the_model(nodes, smooth_folder):
    """Counts the elements in the shard being written, and in every parameter that is gathered just then."""
    held = said_on(nodes[0])["held"]
    assert len(held) >= 3 and max(held) < 0.6 * reference.load(smooth_folder).num_parameters()
    assert not said_on(nodes[1])["held"]


def test_nodes_may_share_the_folder(nodes):
    shared = nodes[0].parent / "shared"
    assert checkpoints_in(shared) == ["finished", "step-000001", "step-000002"]
    assert (shared / "model.safetensors").exists() and not list(shared.glob(".node-*"))


def test_each_node_keeps_its_checkpoints_until_an_overwriting_run_has_finished(nodes):
    for node in nodes:
        assert said_on(node)["kept"] == ["finished", "step-000001", "step-000002"]
        assert checkpoints_in(node / "replaced") == ["finished", "step-000006", "step-000008"]
        assert not (node / "replaced/unfinished-run").exists()
    assert_identical(nodes[0] / "replaced", nodes[0] / "whole-0")


def test_nodes_with_different_data_are_refused(nodes):
    for node in nodes:
        assert "training data: 13 examples" in said_on(node)["unlike"]


def test_a_group_that_deepspeed_makes_waits_as_long_as_ours(tmp_path):
    (tmp_path / "groups.py").write_text(
        "import os, sys, torch\n"
        "sys.path.insert(0, '.')\n"
        "from torch.distributed import distributed_c10d as c10d\n"
        "from utils.training.distributed import Ranks, init_distributed\n"
        "cpu = torch.device('cpu')\n"
        "with init_distributed(Ranks.from_environment(), cpu) as comm:\n"
        "    gloo = c10d.new_group()._get_backend(cpu).options._timeout\n"
        "    waits = gloo, c10d._get_default_timeout('nccl')\n"
        "    comm.barrier()\n"
        "    os._exit(any(wait.total_seconds() != 3600 for wait in waits))\n"
    )
    done = command(*launcher("torchrun", 2), tmp_path / "groups.py")
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    play_node(Path(sys.argv[1]), sys.argv[2:])
    end_process(0, Ranks.from_environment())
