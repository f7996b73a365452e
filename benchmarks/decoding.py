"""Times the greedy answers of prompt_eval.py beside those of transformers' `generate` on padded batches.

    python -m benchmarks.decoding MODEL PROMPTS [flags of prompt_eval.py]

Both sides load the model and answer the same tokens, with our allocator setting. Imports are not timed.
"""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM

from utils.cpu import heap
from utils.data.tokenizing.prompt_form import FORMS, recall_system_prompt
from utils.model.loading import DTYPES
from utils.prompts.flags import PromptEvalFlags, parse_options
from utils.prompts.generation import Answer, answer_all, as_answer, stop_tokens
from utils.prompts.generator import TextGenerator, encode_prompt, find_generator
from utils.prompts.questions import read_prompts


def by_generate(
    generator: TextGenerator, prompts: list[list[int]], options: PromptEvalFlags, batch_size: int
) -> list[Answer]:
    device, tokenizer = "cuda" if torch.cuda.is_available() else "cpu", generator.tokenizer
    dtype = DTYPES.get(options.dtype, "auto")
    model = AutoModelForCausalLM.from_pretrained(generator.name, dtype=dtype, device_map=device)
    heap.keep_freed_host_memory()
    stops, answers = stop_tokens(model, generator), []
    tokenizer.pad_token_id = stops[0]
    for start in range(0, len(prompts), batch_size):
        batch = tokenizer.pad(
            {"input_ids": prompts[start : start + batch_size]}, padding_side="left", return_tensors="pt"
        ).to(device)
        rows = model.generate(
            **batch,
            max_new_tokens=options.max_new_tokens,
            do_sample=False,
            eos_token_id=stops,
            pad_token_id=stops[0],
        )
        answers += [as_answer(row, tokenizer, stops) for row in rows[:, batch.input_ids.shape[1] :].tolist()]
    return answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("prompts")
    parser.add_argument("--batch_sizes", type=int, nargs="*", default=[8, 32], help="for `generate`")
    own, others = parser.parse_known_args()
    models = ["--model_name_or_path_baseline", own.model, "--model_name_or_path_finetune", own.model]
    options = parse_options([*models, "--prompts", own.prompts, *others])
    assert options.prompts
    generator = find_generator(own.model, options)
    system = options.system_prompt
    system = recall_system_prompt(generator.tokenizer) if system is None else system
    form = generator.form or FORMS["human"]
    prompts = [encode_prompt(p, generator, form, system) for p in read_prompts(options.prompts, [])]
    prompts.sort(key=len)  # so that `generate` pads little
    print(f"{len(prompts):,} prompts of {sum(map(len, prompts)) / len(prompts):,.0f} tokens on average")

    started = time.perf_counter()
    ours = [answer for (answer,) in answer_all(generator, prompts, options)]
    our_seconds = time.perf_counter() - started
    print(f"step1-sft: {our_seconds:.1f} s", flush=True)
    for size in own.batch_sizes:
        started = time.perf_counter()
        same = sum(a == b for a, b in zip(ours, by_generate(generator, prompts, options, size), strict=True))
        seconds = time.perf_counter() - started
        lead = seconds / our_seconds
        print(f"generate, batches of {size}: {seconds:.1f} s, {lead:.1f}x; {same} answers equal", flush=True)


if __name__ == "__main__":
    main()
