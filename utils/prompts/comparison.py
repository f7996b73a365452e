"""Ask both models, and lay their answers side by side."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from utils.cpu.heap import release_freed_memory
from utils.data.tokenizing.prompt_form import FORMS, recall_system_prompt
from utils.printable import printable
from utils.prompts.flags import PromptEvalFlags
from utils.prompts.generation import Answer, answer_all
from utils.prompts.generator import TextGenerator, encode_prompt, find_generator
from utils.prompts.questions import Prompt, as_conversation, last_turn

_TITLES = ("Baseline", "Fine-tuned")
_CUT = " [...]"


@dataclass(frozen=True)
class Side:
    name: str
    form: str
    answers: list[list[Answer]]  # for each prompt
    system: str = ""  # of the prompts that have none


def write_prompts(
    prompts: Sequence[Prompt], options: PromptEvalFlags
) -> list[tuple[TextGenerator, str, str, list[list[int]]]]:
    """Each model with its form, its system prompt and the prompts' tokens. No weights are loaded."""
    names = (options.model_name_or_path_baseline, options.model_name_or_path_finetune)
    generators = [find_generator(name, options) for name in names]
    # A model that knows no form sees the text that the other was trained on, or else Human/Assistant.
    known = [g.form for g in generators if g.form and g.form != FORMS["chat"]]
    forms = [generator.form or (*known, FORMS["human"])[0] for generator in generators]
    # Likewise, a model that was trained without a system prompt gets the other's.
    trained = [recall_system_prompt(generator.tokenizer) for generator in generators]
    systems = [
        own or max(trained) if options.system_prompt is None else options.system_prompt for own in trained
    ]
    return [
        (generator, form, system, [encode_prompt(prompt, generator, form, system) for prompt in prompts])
        for generator, form, system in zip(generators, forms, systems, strict=True)
    ]


def compare(prompts: Sequence[Prompt], options: PromptEvalFlags) -> list[Side]:
    sides = []
    for generator, form, system, encoded in write_prompts(prompts, options):
        sides.append(Side(generator.name, form, answer_all(generator, encoded, options), system))
        release_freed_memory()  # layers with a replaced `forward` refer to themselves
    return sides


def _inert(text: str, style: str = "") -> Text:
    """Neither the terminal's control codes nor rich's markup have any effect in it."""
    return Text(printable(text), style)


def show(prompts: Sequence[Prompt], sides: Sequence[Side], console: Console) -> None:
    for title, side in zip(_TITLES, sides, strict=True):
        how = "through its chat template" if side.form == FORMS["chat"] else f"as {side.form!r}"
        console.print(_inert(f"{title}: {side.name}, asked {how}"), soft_wrap=True)
        if side.system:
            console.print(
                _inert(f"  System prompt, where a row has none: {side.system!r:.200}"), soft_wrap=True
            )
    for number, prompt in enumerate(prompts):
        table = Table(
            *(Column(title, ratio=1, overflow="fold") for title in _TITLES),
            box=box.SQUARE,
            expand=True,
            show_lines=True,
        )
        for pair in zip(*(side.answers[number] for side in sides), strict=True):
            table.add_row(*(_inert(answer.text + ("" if answer.ended else _CUT)) for answer in pair))
        console.print()
        console.print(_inert(f"Prompt {number + 1}: {last_turn(prompt).strip()}", "bold"))
        for message in as_conversation(prompt).messages[:-1]:
            console.print(_inert(f"  after {message['role']}: {message['content']!r:.200}", "dim"))
        console.print(table)
