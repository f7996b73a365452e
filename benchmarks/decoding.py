"""Times the greedy answers of prompt_eval.py beside those of transformers' `generate` on padded batches.

    python -m benchmarks.decoding MODEL PROMPTS [flags of prompt_eval.py]

Each side loads the model and answers the same tokens in a process of its own. Imports are not timed.
"""

import argparse
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
from transformers import AutoModelForCausalLM

from utils.cpu import heap
from utils.model.loading import DTYPES
from utils.prompts.comparison import write_prompts
from utils.prompts.flags import PromptEvalFlags, parse_options
from utils.prompts.generation import Answer, answer_all, as_answer, stop_tokens
from utils.prompts.generator import TextGenerator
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


def by_us(generator: TextGenerator, prompts: list[list[int]], options: PromptEvalFlags) -> list[Answer]:
    return [answer for (answer,) in answer_all(generator, prompts, options)]


def _timed(answer: Callable[[], list[Answer]]) -> tuple[list[Answer], float]:
    started = time.perf_counter()
    return answer(), time.perf_counter() - started


def timed_apart(answer: Callable[[], list[Answer]]) -> tuple[list[Answer], float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_timed, answer).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("prompts")
    parser.add_argument("--batch_sizes", type=int, nargs="*", default=[8, 32], help="for `generate`")
    own, others = parser.parse_known_args()
    models = ["--model_name_or_path_baseline", own.model, "--model_name_or_path_finetune", own.model]
    options = parse_options([*models, "--prompts", own.prompts, *others])
    assert options.prompts
    generator, _, _, prompts = write_prompts(read_prompts(options.prompts, []), options)[0]
    prompts.sort(key=len)  # so that `generate` pads little
    print(f"{len(prompts):,} prompts of {sum(map(len, prompts)) / len(prompts):,.0f} tokens on average")

    peers = {
        size: timed_apart(partial(by_generate, generator, prompts, options, size)) for size in own.batch_sizes
    }
    heap.configure_host_allocator()  # as prompt_eval.py does. Its small kernel caches could slow the peers
    ours, our_seconds = timed_apart(partial(by_us, generator, prompts, options))
    print(f"step1-sft: {our_seconds:.1f} s")
    for size, (answers, seconds) in peers.items():
        same = sum(a == b for a, b in zip(ours, answers, strict=True))
        lead = seconds / our_seconds
        print(f"generate, batches of {size}: {seconds:.1f} s, {lead:.1f}x; {same} answers equal")


if __name__ == "__main__":
    main()
