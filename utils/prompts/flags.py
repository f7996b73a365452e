"""The flags of prompt_eval.py. Imports no torch, so that --help is instant."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from utils.data.tokenizing.prompt_form import FORMS
from utils.errors import UserError
from utils.prompts.questions import BUILT_IN
from utils.settings.command_line import Parser
from utils.settings.flags import COUNT, DTYPES, NOT_NEGATIVE, SEED

_NEEDS_REMOTE_CODE = "which transformers now has only as code to fetch from the Hub and run"


@dataclass(frozen=True)
class PromptEvalFlags:
    model_name_or_path_baseline: str
    model_name_or_path_finetune: str
    prompts: Path | None
    language: str
    prompt_format: str
    system_prompt: str | None
    max_new_tokens: int
    num_return_sequences: int
    num_beams: int
    num_beam_groups: int
    top_k: int | None
    penalty_alpha: float
    seed: int
    add_eot_token: bool
    dtype: str
    trust_remote_code: bool

    def __post_init__(self) -> None:
        if self.num_beam_groups > 1:
            raise UserError(
                f"--num_beam_groups asks for diverse beam search, {_NEEDS_REMOTE_CODE}.",
                "For several different answers, use --top_k 50 with --num_return_sequences.",
            )
        if self.penalty_alpha:
            raise UserError(
                f"--penalty_alpha asks for contrastive search, {_NEEDS_REMOTE_CODE}.",
                "Leave it out. --top_k samples, and --num_beams searches.",
            )
        if self.num_return_sequences > self.num_beams and (self.num_beams > 1 or not self.top_k):
            raise UserError(
                f"--num_return_sequences is {self.num_return_sequences}, but "
                + ("greedy decoding has one answer." if self.num_beams == 1 else "there are fewer beams."),
                f"Give --num_beams {self.num_return_sequences}, or sample with --top_k alone.",
            )


def make_parser() -> Parser:
    parser = Parser(
        usage="%(prog)s --model_name_or_path_baseline MODEL --model_name_or_path_finetune MODEL [flags]",
        description="Two models' answers to the same prompts, side by side.",
    )
    add = parser.add_argument
    add("--model_name_or_path_baseline", required=True, metavar="MODEL", help="a Hub name or a folder")
    add(
        "--model_name_or_path_finetune",
        required=True,
        metavar="MODEL",
        help="the same, an adapter or a checkpoint",
    )
    add("--prompts", type=Path, metavar="FILE", help="a .txt file of one a line, or a data file of prompts")
    add("--language", choices=BUILT_IN, default="English", help="of the built-in prompts (default: English)")
    add(
        "--prompt_format",
        choices=("auto", *FORMS),
        default="auto",
        help="for both models (default: auto, the form that each was trained on)",
    )
    add("--system_prompt", metavar="TEXT", help="for rows that have none (default: the one trained with)")
    add("--max_new_tokens", type=COUNT, default=100, help="most tokens in an answer (default: 100)")
    add("--num_return_sequences", type=COUNT, default=1, help="answers to each prompt (default: 1)")
    add("--num_beams", type=COUNT, default=1, help="above 1, beam search (default: greedy decoding)")
    add("--num_beam_groups", type=COUNT, default=1, help="only 1 is supported")
    add("--top_k", type=COUNT, help="sample from this many likeliest tokens (default: no sampling)")
    add("--penalty_alpha", type=NOT_NEGATIVE, default=0.0, help="only 0 is supported")
    add("--seed", type=SEED, default=1234, help="decides the samples of --top_k (default: 1234)")
    add("--add_eot_token", action="store_true", help="also stop at <|endoftext|>")
    add("--dtype", choices=DTYPES, default="auto", help="default: as stored, but fp32 for fp16 on a CPU")
    add("--trust_remote_code", action="store_true", help="allow the models' own Python code to run")
    return parser


def parse_options(arguments: Sequence[str] | None = None) -> PromptEvalFlags:
    return PromptEvalFlags(**vars(make_parser().parse_args(arguments)))
