"""TRL's SFTTrainer with PEFT and without gradient checkpointing, at one named setting."""

from typing import Any

import datasets
import numpy as np
import torch
import transformers
import trl

from benchmarks.peers.job import Batch, Job, as_row, even_batch_size, in_batches
from benchmarks.peers.model import blocks, load_for_autocast, make_optimizer
from benchmarks.peers.record import Recorder
from benchmarks.peers.trl_setting import TrlSetting
from utils.errors import UserError


def varlen_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    **extras: Any,
) -> tuple[torch.Tensor, None]:
    """What flash-attn does with a padding-free batch, by the same kernel as torch ships it."""
    from torch.nn.attention.varlen import varlen_attn

    if extras.get("dropout") or extras.get("softcap"):
        raise UserError("torch's variable-length kernel lacks this model's attention dropout or softcap.")
    # Under autocast, rotary embeddings leave queries and keys in fp32.
    query, key, value = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, dim=1), value.repeat_interleave(group, dim=1)
    starts, longest = extras["cu_seq_lens_q"], extras["max_length_q"]
    window = ((extras.get("sliding_window") or 0) - 1, 0)
    output: Any = varlen_attn(
        query, key, value, starts, starts, longest, longest, scale=extras.get("scaling"), window_size=window
    )
    return output[None], None


class Trainer(trl.SFTTrainer):
    """Overriding compute_loss is the way that TRL offers to use another loss."""

    features: frozenset[str]

    def compute_loss(
        self, model: Any, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> torch.Tensor:
        if "logits" in self.features:
            return model(**inputs, use_cache=False, num_items_in_batch=num_items_in_batch).loss
        if "liger" in self.features:
            return self.liger_loss(inputs, num_items_in_batch)
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    def liger_loss(self, inputs: Batch, labels_in_step: torch.Tensor | None) -> torch.Tensor:
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        labels = inputs["labels"][:, 1:].flatten()
        head = self.model.get_output_embeddings()
        loss = LigerFusedLinearCrossEntropyLoss(
            reduction="sum",
            accum_dtype=torch.float32,
            softcap=getattr(self.model.config, "final_logit_softcapping", None),
        )
        with self.accelerator.autocast():
            hidden = hidden_states(self.model, inputs)[:, :-1].flatten(0, 1)
            dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else hidden.dtype
            total = loss(head.weight.to(dtype), hidden.to(dtype), labels, head.bias)
        return total / ((labels >= 0).sum() if labels_in_step is None else labels_in_step)


def hidden_states(model: Any, inputs: Batch) -> torch.Tensor:
    unwrapped = model.get_base_model() if hasattr(model, "peft_config") else model
    given = {name: value for name, value in inputs.items() if name != "labels"}
    return unwrapped.base_model(**given, use_cache=False).last_hidden_state


def collate(job: Job, trainer: Trainer, rows: list[dict[str, list[int]]]) -> Batch:
    batch = trainer.data_collator(rows)
    return {name: value.to(job.device) if torch.is_tensor(value) else value for name, value in batch.items()}


@torch.no_grad()
def refuse_leaks(job: Job, trainer: Trainer) -> None:
    """Some models let flattened examples attend to each other, which is different work."""
    trainer.model.eval()
    outputs = []
    for neighbour in ([5, 6, 7, 8], [9, 10, 11, 12]):
        batch = collate(job, trainer, [{"input_ids": neighbour}, {"input_ids": [13, 14, 15, 16]}])
        with job.autocast():
            outputs.append(hidden_states(trainer.model, batch)[0, 4:8].float())
    if (outputs[0] - outputs[1]).norm() > 1e-3 * outputs[0].norm():
        raise UserError("Not equal work: at this setting, examples attend to each other.")


def group_by_length(steps: list[np.ndarray], lengths: np.ndarray, batch_size: int) -> list[np.ndarray]:
    """The same examples in batches of similar lengths, dealt out to as many steps."""
    examples = np.concatenate(steps)
    batches = in_batches(examples[np.argsort(-lengths[examples], kind="stable")], batch_size)
    return [np.concatenate(batches[first :: len(steps)]) for first in range(len(steps))]


def train(job: Job, setting: TrlSetting, warmup_steps: int) -> None:
    features = setting.features
    if job.device.type != "cuda" and features & {"varlen", "liger"}:
        raise UserError("The features varlen and liger need a GPU.")
    if "tight" in features or setting.padding_free:
        torch.backends.cuda.enable_cudnn_sdp(False)  # TRL's "auto" padding is there to spare it new shapes
    transformers.AttentionInterface.register("torch_varlen", varlen_attention)
    model = load_for_autocast(job, "torch_varlen" if "varlen" in features else None, "int8" in features)
    batch_size = even_batch_size(job, setting.batch_size)
    steps, eval_order = job.steps, np.arange(len(job.eval))
    if "grouped" in features:
        # TRL's own sampler would mix the warm-up's examples with the timed ones.
        parts = (steps[:warmup_steps], steps[warmup_steps:])
        steps = [step for part in parts for step in group_by_length(part, job.train.lengths, batch_size)]
        eval_order = np.argsort(job.eval.lengths)
    recorder = Recorder(job, model)

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            recorder.start_clock()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            recorder.end_step(steps[recorder.steps], trainer.accelerator.optimizer_step_was_skipped)

    arguments = trl.SFTConfig(
        output_dir=str(job.settings.output_dir),
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=job.settings.examples_per_step(1) // batch_size,
        max_steps=len(steps),
        max_grad_norm=job.settings.max_grad_norm,
        seed=job.settings.seed,
        bf16=job.dtype == torch.bfloat16,
        fp16=job.dtype == torch.float16,
        use_cpu=job.device.type == "cpu",
        gradient_checkpointing=False,
        use_liger_kernel="liger" in features,
        padding_free=setting.padding_free,
        pad_to_multiple_of=16 if "tight" in features else None if setting.padding_free else "auto",
        max_length=None,
        train_sampling_strategy="sequential",
        dataset_kwargs={"skip_prepare_dataset": True},
        logging_nan_inf_filter=False,  # it waits for the device after every micro-batch
        logging_strategy="no",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=datasets.Dataset.from_list([as_row(job.train, i) for i in np.concatenate(steps)]),
        processing_class=job.tokenizer,
        optimizers=make_optimizer(job, model),
        callbacks=[Clock()],
    )
    trainer.features = features
    if setting.padding_free:
        refuse_leaks(job, trainer)
    if "compile" in features:
        # Whole-model compilation (torch_compile=True) traces every block anew and takes minutes.
        for block in blocks(model):
            block.compile(dynamic=True)

    def mean_loss(indices: np.ndarray) -> torch.Tensor:
        with job.autocast():
            return trainer.compute_loss(model, collate(job, trainer, [as_row(job.eval, i) for i in indices]))

    def evaluate() -> None:
        with torch.compiler.set_stance("force_eager"):  # too short to repay a compilation of its own
            recorder.evaluate(in_batches(eval_order, batch_size), mean_loss)

    evaluate()
    trainer.train()
    evaluate()
    recorder.finish()
